# The everyday commands. Each installs what it lacks (see tools/setup) and then drives CMake.
#
#   make            the libraries, the command-line tool and the examples, in build/
#   make demo       train a convnet on Fashion-MNIST; DATA=folder names a copy of the data
#   make test       the C and Python tests, or test-c and test-python alone; PYTEST_ARGS is passed to pytest
#   make lint       the formatters' and linters' checks; `make format` applies the formatters and remakes docs/c-api.md
#   make sanitize   the C tests under ASan and UBSan, and the thread tests under TSan
#   make test-arm64 the C tests, cross-compiled and run under qemu-user, NEON kernels included
#   make fuzz       each file reader under libFuzzer for FUZZ_SECONDS
#   make bench      Tinsmith beside its peers; BENCH_ARGS is passed to bench/run.py
#   make wheel      a manylinux wheel that carries its libraries, in dist/
#   make macos      the C libraries, cross-compiled for macOS on arm64, in build-macos/
#   make install    into PREFIX

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)
# The Python environment for tests, linters and peers. PyTorch makes it several GB, so all checkouts share one.
export TINSMITH_ENV ?= $(CACHE)/tinsmith-dev/env
BUILD ?= build
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 60
DEBIAN_DATA := /usr/share/datasets/fashion-mnist
DOWNLOADED_DATA := $(CACHE)/tinsmith-dev/fashion-mnist

BIN := $(TINSMITH_ENV)/bin
PYTHON := PYTHONPATH="$(CURDIR)/python" TINSMITH_BUILD="$(abspath $(BUILD))" "$(BIN)/python"
C_FILES = $(shell find $(wildcard include src cli examples tests python bench) -name '*.[ch]')
TIDY_FILES = $(filter-out python/% bench/% tests/install/% tests/fuzz/% tests/gpu/%,$(filter %.c,$(C_FILES)))
CTEST := ctest --output-on-failure --no-tests=error -j $(JOBS)

# $(call cmake,folder,options,targets)
define cmake
@cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) $(CMAKE_ARGS) >/dev/null
@cmake --build $(1) -j $(JOBS) $(if $(3),--target $(3))
endef

.PHONY: all python demo test test-c test-python test-arm64 lint format sanitize fuzz bench wheel macos install clean
.NOTPARALLEL:

all:
	@tools/setup build
	$(call cmake,$(BUILD))

python:
	@tools/setup build test
	$(call cmake,$(BUILD),-DTINSMITH_PYTHON=ON -DPython_EXECUTABLE="$(BIN)/python")

demo:
	@tools/setup build
	$(if $(DATA),,@tools/fetch-fashion-mnist "$(DEBIAN_DATA)" "$(DOWNLOADED_DATA)")
	$(call cmake,$(BUILD),,train_fashion)
	@data="$(or $(DATA),$(DEBIAN_DATA))"; $(if $(DATA),,[ -d "$$data" ] || data="$(DOWNLOADED_DATA)";) \
	  $(BUILD)/train_fashion "$$data"

test: test-c test-python

test-c: python
	cd $(BUILD) && $(CTEST)

test-python: python
	$(PYTHON) -m pytest -q -n $(JOBS) $(PYTEST_ARGS)

lint: python
	@tools/setup lint
	clang-format --dry-run --Werror $(C_FILES)
	@echo clang-tidy; printf '%s\n' $(TIDY_FILES) | xargs -P $(JOBS) -n 8 \
	  clang-tidy -p $(BUILD) --quiet --extra-arg=-fno-caret-diagnostics --extra-arg=-Wno-ignored-optimization-argument
	"$(BIN)/ruff" format --check --quiet
	"$(BIN)/ruff" check --quiet
	"$(BIN)/mypy"
	@"$(BIN)/python" tools/write_reference.py | cmp -s - docs/c-api.md || { echo "docs/c-api.md is stale: run make format"; exit 1; }

format:
	@tools/setup lint
	clang-format -i $(C_FILES)
	"$(BIN)/python" tools/write_reference.py > docs/c-api.md
	"$(BIN)/ruff" format --quiet
	"$(BIN)/ruff" check --quiet --fix

SANITIZED := -DCMAKE_C_FLAGS=-O1 -DTINSMITH_PROGRAMS=OFF -DTINSMITH_INSTALL=OFF
THREAD_TESTS = $(basename $(notdir $(wildcard tests/c/test_*thread*.c tests/c/models/test_*thread*.c)))

sanitize:
	@tools/setup build c-test
	$(call cmake,$(BUILD)-asan,$(SANITIZED) -DTINSMITH_SANITIZE=address$(COMMA)undefined)
	cd $(BUILD)-asan && ASAN_OPTIONS=allocator_may_return_null=1 $(CTEST)
	$(call cmake,$(BUILD)-tsan,$(SANITIZED) -DTINSMITH_SANITIZE=thread,$(THREAD_TESTS))
	cd $(BUILD)-tsan && TSAN_OPTIONS=die_after_fork=0 $(CTEST) -R thread

ARM64_CC := aarch64-linux-gnu-gcc

# The emulated tests start the cross compiler, at native speed, for their kernels.
test-arm64:
	@tools/setup build arm64
	$(call cmake,$(BUILD)-arm64,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_C_COMPILER=$(ARM64_CC) -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 -DTINSMITH_PROGRAMS=OFF -DTINSMITH_MODELS=OFF)
	cd $(BUILD)-arm64 && CC=$(ARM64_CC) $(CTEST)

FUZZERS = $(basename $(notdir $(wildcard tests/fuzz/fuzz_*.c tests/fuzz/models/fuzz_*.c)))

fuzz:
	@tools/setup build c-test fuzz
	$(call cmake,$(BUILD)-fuzz,$(SANITIZED) -DCMAKE_C_COMPILER=clang -DTINSMITH_FUZZ=ON \
	  -DTINSMITH_SANITIZE=address$(COMMA)undefined,$(FUZZERS))
	set -e; for fuzzer in $(FUZZERS); do \
	  mkdir -p $(BUILD)-fuzz/corpus/$$fuzzer; \
	  $(BUILD)-fuzz/$$fuzzer -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=$(BUILD)-fuzz/ -verbosity=0 \
	    -print_final_stats=1 $(BUILD)-fuzz/corpus/$$fuzzer tests/fuzz/seeds/$${fuzzer#fuzz_}; \
	done

# Start-up times are fair only if every library has its bytecode. Some ship files for other versions of Python.
bench: python
	@tools/setup bench
	@$(PYTHON) -m compileall -qq -j $(JOBS) "$(TINSMITH_ENV)/lib" python || true
	$(PYTHON) bench/run.py $(BENCH_ARGS)

CARRIED_PACKAGES := libjansson-dev;libnanopb-dev;libpcre2-dev;libutf8proc-dev

# auditwheel copies those libraries into the wheel, and tags it with the oldest C library that has all that it calls.
wheel:
	@tools/setup build wheel
	rm -f $(BUILD)-wheel/*.whl dist/tinsmith-*.whl
	"$(BIN)/python" -m pip wheel . --quiet --no-deps --wheel-dir $(BUILD)-wheel --config-settings build-dir=$(BUILD)-wheel \
	  --config-settings cmake.define.CARRIED_PACKAGES="$(CARRIED_PACKAGES)"
	PATH="$(BIN):$$PATH" auditwheel repair --wheel-dir dist $(BUILD)-wheel/*.whl

MACOS_ROOT = $(abspath $(BUILD))-macos/root

macos:
	@tools/setup build macos
	@tools/write-macos-root "$(MACOS_ROOT)" "$(BIN)/python"
	$(call cmake,$(BUILD)-macos,-DCMAKE_TOOLCHAIN_FILE="$(MACOS_ROOT)/toolchain.cmake" -DTINSMITH_TESTS=OFF \
	  -DTINSMITH_PROGRAMS=OFF -DTINSMITH_MODELS=OFF)

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan $(BUILD)-fuzz $(BUILD)-arm64 $(BUILD)-wheel $(BUILD)-macos dist

COMMA := ,
