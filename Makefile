PYTHON ?= python3
VENV ?= .venv
# The pinned stack needs Python 3.11 or later. On 3.10, pip picks the versions.
PINS = $(shell $(PYTHON) -c "import sys; print('-c constraints/latest.txt' * (sys.version_info >= (3, 11)))")

.PHONY: demo test cluster lint docs java

demo: java $(VENV)/.sparktf
	SPARK_LOCAL_IP=127.0.0.1 $(VENV)/bin/sparktf demo

test: java $(VENV)/.sparktf-test
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile

cluster: java $(VENV)/.sparktf-test
	$(VENV)/bin/python -m tests.hadoop

lint: $(VENV)/.sparktf-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(VENV)/.sparktf-test
	$(VENV)/bin/python -W ignore -m pdoc -d google --no-show-source -t docs/reference -o build/api sparktf

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || { \
	  echo "Spark needs Java, and none runs from JAVA_HOME or PATH."; \
	  echo "Install Java 17: apt install openjdk-17-jre-headless, or brew install openjdk@17."; \
	  exit 1; }

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.sparktf: pyproject.toml constraints/latest.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q $(PINS) -e .
	touch $@

$(VENV)/.sparktf-test: pyproject.toml constraints/latest.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q $(PINS) -e ".[test,lint,docs]"
	touch $@ $(VENV)/.sparktf
