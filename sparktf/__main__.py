import sys

from sparktf.cli import main

sys.exit(main())
