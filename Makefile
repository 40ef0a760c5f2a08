# Every target sets up what it needs in .venv. Only Python 3.15 and GCC or Clang are assumed.
PYTHON ?= python3
VENV ?= .venv
PEER_VENV ?= .venv-peers
export PEER_PYTHON ?= $(abspath $(PEER_VENV))/bin/python
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
RUN := "$(BIN)/python"
PIP := $(RUN) -m pip install --quiet
INSTALL := $(PIP) --no-build-isolation

# Directories are listed too, so that removing a file also causes a rebuild.
SOURCES := meson.build meson.options $(shell find src -name __pycache__ -prune -o -print)

.PHONY: install demo test test-levels lint gate bench bench-peers bench-page docs wheel sanitize clean
.NOTPARALLEL:
.PRECIOUS: $(VENV)/group-%

install: $(VENV)/installed

demo: install
	$(RUN) examples/demo.py

test: install $(VENV)/group-test
	$(RUN) -m pytest $(ARGS)

test-levels: install $(VENV)/group-test
	levels=$$($(RUN) -c 'from fastreg._kernels import dispatch; print(*dispatch.AVAILABLE_LEVELS)') && \
	for level in $$levels; do \
	  echo "SIMD level $$level"; FASTREG_SIMD=$$level $(RUN) -m pytest $(ARGS) || exit; \
	done

lint: $(VENV)/group-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	"$(BIN)/cython-lint" $(filter %.pyx %.pxd,$(SOURCES))
	$(RUN) -m mypy

gate: install $(VENV)/group-gate
	$(RUN) -m benchmarks gate $(if $(BASE),--base "$(BASE)") $(ARGS)

bench: install $(VENV)/group-bench
	$(RUN) -m benchmarks run $(ARGS)

# The peers that do not install beside fastreg. `make bench` omits each one that is absent.
bench-peers:
	python3.14 -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/python -m pip install --quiet --group external-peers
	-$(PEER_VENV)/bin/python -m pip install --quiet --group external-source-peers

bench-page: install $(VENV)/group-bench
	$(RUN) -m benchmarks page

docs: install
	$(RUN) tools/api_reference.py

# The wheel is built from the sdist, which holds the last commit.
wheel: $(VENV)/group-wheel
	rm -rf dist build/unrepaired
	$(RUN) -m build --outdir build/unrepaired
	mkdir dist
	mv build/unrepaired/*.tar.gz dist
ifeq ($(shell uname),Linux)
	$(RUN) -m auditwheel repair --wheel-dir dist build/unrepaired/*.whl
else
	mv build/unrepaired/*.whl dist
endif

# Python itself is not instrumented, so GCC's sanitizer library is preloaded, with the C++ library
# whose exceptions it intercepts. Output is captured above the file descriptors, or a report
# would be lost when it ends the process.
sanitize: install $(VENV)/group-test
	CC=gcc CFLAGS="-g1 -fno-sanitize-recover=all" $(INSTALL) --no-deps --upgrade \
	  --target build/sanitize/site -Cbuild-dir=build/sanitize/meson -Csetup-args=-Doptimization=1 \
	  -Csetup-args=-Db_sanitize=address,undefined -Csetup-args=-Dbounds_checks=true .
	PYTHONPATH="$(CURDIR)/build/sanitize/site" PYTHONMALLOC=malloc \
	  LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	  $(RUN) -m pytest --capture=sys $(ARGS)

clean:
	rm -rf $(VENV) $(PEER_VENV) build dist

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/group-%: pyproject.toml $(VENV)/created
	$(PIP) --group $*
	touch $@

$(VENV)/installed: $(VENV)/group-build $(SOURCES)
	@echo "Compiling fastreg. The first build takes a few minutes."
	$(INSTALL) -Cbuild-dir=$(VENV)/build .
	touch $@
