# For those who have make: `make test ARGS=-x` is `python run.py test -x`.
PYTHON ?= python3

.PHONY: demo test test-install lint docs
demo test test-install lint docs:
	$(PYTHON) run.py $@ $(ARGS)
