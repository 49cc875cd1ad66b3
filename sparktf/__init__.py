from sparktf._context import context
from sparktf.errors import *
from sparktf.io import *
from sparktf.runner import *
