PYTHON ?= python3
SECONDS ?= 600
BIN := .venv/bin
DECLARATIONS := $(shell find -L messenger -name '*.pxd')
COMPILED := $(DECLARATIONS) $(wildcard $(DECLARATIONS:.pxd=.py) $(DECLARATIONS:.pxd=.pyx))
GENERATED := $(DECLARATIONS:%.pxd=build/%.c)
# Spares a later build the translation to C. See setup.py.
REUSE := GENERATED_C="$(CURDIR)/build/messenger"
STRICT = -Wall -Wextra -Werror \
	-I$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

.PHONY: demo build test lint quick wheels lab lab-packages fuzz aarch64 bench soak clean

demo: .venv/.package
	$(BIN)/python examples/demo.py

# Compiles what has changed. The other targets do so too.
build: .venv/.dev

# Everything. The system packages come first, since tests outside the lab use some too.
# With ccache, the checkout, the first wheel and the packaging tests share one compilation.
test: export PATH := /usr/lib/ccache:$(PATH)
test:
	$(MAKE) -j 2 lab-packages lint
	$(REUSE) $(BIN)/python -m tests.on_wheel --lab
	$(REUSE) BUILT=dist $(BIN)/pytest -n 2 --dist loadfile -m "(packaging or release) and not lab"

lab-packages: .venv/.pip
	$(BIN)/python -m tests.lab.install

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(CC) $(STRICT) -std=gnu11 -O2 -shared -fPIC -o /dev/null _native/*.c _native/bytes/*.c
	$(CC) $(STRICT) -Wno-unused-but-set-variable -fsyntax-only -I_native/bytes $(GENERATED)

quick: .venv/.dev
	$(BIN)/pytest -n 2 -m "not (lab or packaging or release or standin or netns or slow)"
	$(BIN)/python -m pytest -n 2 -m "interpreted and not slow" -p tests.interpreted

wheels: .venv/.dev
	$(REUSE) $(BIN)/python -m tests.on_wheel --all

lab: .venv/.dev
	$(BIN)/pytest -m lab

fuzz: .venv/.dev
	$(BIN)/pip install --quiet --group fuzz
	$(REUSE) $(BIN)/python -m tests.fuzz -max_total_time=$(SECONDS)

aarch64: .venv/.dev
	$(REUSE) $(BIN)/python -m tests.aarch64

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(SUITES)

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak

clean:
	rm -rf .venv build dist *.egg-info
	find messenger protocols -name '*.so' -delete

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade "pip>=25.1"
	touch $@

.venv/.installed: .venv/.pip pyproject.toml
	$(BIN)/pip install --quiet --group build
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

# Installing compiles everything too.
.venv/.package: .venv/.installed setup.py $(COMPILED) $(wildcard _native/*.* _native/bytes/*)
	$(if $(filter $<,$?),,$(BIN)/python setup.py --quiet build_ext --inplace)
	touch $@

.venv/.dev: .venv/.package
	$(BIN)/pip install --quiet --group dev
	touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install --quiet --group bench
	$(BIN)/pip install --quiet ucxx-cu12 || echo "UCXX did not install, and is left out"
	$(BIN)/pip install --quiet --no-deps nixl-cu12 || echo "NIXL did not install, and is left out"
	$(BIN)/pip install --quiet --no-deps mooncake-transfer-engine-non-cuda \
		|| echo "Mooncake did not install, and is left out"
	touch $@
