# Each target sets up what it needs: a virtual environment here, and allocators in your cache.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PROBE := allocators/build/libleakhunt-probe.so
C_SOURCES := $(shell find allocators soak tests -name "*.[ch]" -o -name "*.cpp")
FROM_CONDA_FORGE = $(BIN)/python tests/support/conda_forge.py $@
conda_platform = linux-$(subst x86_,,$(1))
# The processor that `make dist` builds for.
MACHINE ?= $(shell uname -m)
DIST ?= dist
# auditwheel can check a wheel for any processor, but offers only the tags of the one that it is on.
AUDITWHEEL := $(BIN)/python -c 'import platform; platform.machine = lambda: "$(MACHINE)"; \
	import auditwheel.main; exit(auditwheel.main.main())'
TEST_NEEDS := allocators test-tools .tools/pythons .tools/actionlint .tools/prometheus \
	.tools/geckodriver .tools/manylinux-$(MACHINE)
export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of interpreters, which would each compile all that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: soak soak-nightly demo test test-unit lint format bench allocators test-tools clean dist
.PHONY: check-suites check-endurance check-manual check-tables check-hazards check-reader
.PHONY: check-platforms check-long check-frameworks check-attach check-monitor

demo: .venv/installed $(PROBE)
	-@$(BIN)/leakhunt allocators install jemalloc mimalloc >/dev/null
	@$(BIN)/leakhunt demo $(ARGS)

test: lint $(TEST_NEEDS)
	$(BIN)/pytest -n 3 --dist worksteal -rfER $(ARGS)

test-unit: .venv/installed-dev
	$(BIN)/pytest tests/unit $(ARGS)

soak: .venv/installed $(PROBE) allocators
	$(BIN)/leakhunt gate soak/pull-request.toml $(ARGS)

soak-nightly: .venv/installed $(PROBE) allocators .tools/minilm.onnx
	$(BIN)/leakhunt gate soak/nightly.toml $(ARGS)

lint: .venv/installed-dev
	$(BIN)/python allocators/build_probe.py -Werror
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run -Werror $(C_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_SOURCES)

# The benchmarks that need quiet cores come last.
bench: .venv/installed-dev $(PROBE) allocators test-tools
	@.ci/need 'heaptrack --version && valgrind --version' heaptrack valgrind
	$(BIN)/python soak/bench_overhead.py --rounds 3
	$(BIN)/python soak/bench_overhead.py --instructions
	$(BIN)/python soak/bench_holders.py
	$(BIN)/python soak/bench_holders.py --workers 2
	$(BIN)/python soak/bench_lasting.py
	$(BIN)/python soak/bench_compare.py --same 10 --slower 4
	$(BIN)/python soak/bench_accuracy.py --first-seed 33000 --count 300 --jobs 22
	$(BIN)/python soak/bench_programs.py
	$(BIN)/python soak/bench_gate.py --runs 6
	$(BIN)/python soak/bench_server.py
	$(BIN)/python soak/bench_pauses.py
	$(BIN)/python soak/bench_report.py
	$(BIN)/python soak/bench_scale.py
	$(BIN)/python soak/bench_trigger.py --seeds 2
	$(BIN)/python soak/bench_footprint.py

check-long: .venv/installed-dev $(TEST_NEEDS) .tools/pprof
	$(BIN)/pytest -n 3 --dist worksteal -rfER -m long --ignore tests/frameworks \
	  --ignore tests/process/project/test_manual.py $(ARGS)

check-frameworks: .venv/installed-dev $(PROBE) allocators test-tools .tools/java-8
	$(BIN)/pytest -n 2 --dist worksteal -rfE -m long tests/frameworks $(ARGS)

check-suites: .venv/installed $(PROBE) allocators .tools/pythons .tools/suites/installed
	$(BIN)/python soak/check_suites.py $(ARGS)

check-endurance: .venv/installed $(PROBE)
	$(BIN)/python soak/check_endurance.py $(ARGS)

check-hazards: .venv/installed-dev $(PROBE) allocators test-tools .tools/pythons
	HAZARD_ROUNDS=300 $(BIN)/pytest -n 2 -m '' tests/process/probe/hazards/test_hazards.py $(ARGS)

check-attach: .venv/installed-dev $(PROBE) test-tools
	$(BIN)/python soak/bench_attach.py $(ARGS)

check-monitor: .venv/installed-dev $(PROBE)
	$(BIN)/python soak/check_monitor.py $(ARGS)

check-reader: .venv/installed-dev
	$(BIN)/python soak/fuzz_reader.py $(ARGS)

check-tables: .venv/installed test-tools
	PYTHONPATH=allocators $(BIN)/python soak/check_tables.py $(ARGS)

check-manual: .venv/installed-dev $(PROBE) allocators test-tools
	$(BIN)/pytest -n 2 -m '' tests/process/project/test_manual.py $(ARGS)

check-platforms: .venv/installed-dev allocators test-tools .tools/pythons .tools/patchelf \
	$(foreach each,x86_64 aarch64,.tools/manylinux-$(each) .tools/python-$(each)) \
	.tools/glibc-2.34 .tools/glibc-2.39 .tools/qemu-user
	$(BIN)/python soak/check_platforms.py $(ARGS)

# uv builds the wheel from the sdist, which proves the sdist too.
dist: .venv/installed-dev .tools/manylinux-$(MACHINE)
	CC=$(CURDIR)/.tools/manylinux-$(MACHINE)/bin/$(MACHINE)-conda-linux-gnu-gcc \
	  $(BIN)/uv build -q --python $(BIN)/python --out-dir $(DIST)
	$(AUDITWHEEL) repair --plat manylinux_2_28_$(MACHINE) --only-plat --patcher none \
	  --wheel-dir $(DIST) $(DIST)/*-linux_$(MACHINE).whl
	rm $(DIST)/*-linux_$(MACHINE).whl

test-tools:
	@.ci/need 'c++ --version && addr2line --version' g++ binutils
	@.ci/need 'gdb --version && setpriv --version && unshare --version' gdb util-linux
	@.ci/need 'javac -version' default-jdk-headless
	@.ci/need 'node --version' nodejs
	@.ci/need 'openssl version' openssl
	@.ci/need 'musl-gcc --version' musl-tools
	@.ci/need '/sbin/ldconfig -p | grep -q libunwind.so.8' libunwind8
	@.ci/need 'chromium --version' chromium
	@.ci/need 'firefox-esr --version || firefox --version' firefox-esr

allocators: .venv/installed $(PROBE)
	$(BIN)/leakhunt allocators install

.venv/installed: pyproject.toml
	@test -n "$(PYTHON)" || { echo "leakhunt needs Python 3.11 or newer. Install it, or set PYTHON."; exit 2; }
	@.ci/need '$(CC) --version' gcc libc6-dev
	@.ci/need '$(PYTHON) -c "import ensurepip"' python3-venv
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q -e '.[demo]'
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q --group dev
	@touch $@

$(PROBE): $(wildcard allocators/probe/* allocators/probe/*/*) allocators/build_probe.py | .venv/installed
	$(BIN)/python allocators/build_probe.py

.tools/pythons: tests/support/get_pythons.py | .venv/installed-dev
	$(BIN)/python tests/support/get_pythons.py
	@touch $@

.tools/actionlint: | .venv/installed-dev
	$(FROM_CONDA_FORGE) actionlint shellcheck

# A compiler for glibc 2.28. As it comes, it would write its own path into the probe.
.tools/manylinux-%: | .venv/installed-dev
	$(FROM_CONDA_FORGE) gxx_impl_$(call conda_platform,$*)=14 sysroot_$(call conda_platform,$*)=2.28
	sed -i 's/%{!static:-rpath [^}]*}//' $@/lib/gcc/*/*/specs

.tools/glibc-%: | .venv/installed-dev
	$(FROM_CONDA_FORGE) sysroot_linux-64=$* sysroot_linux-aarch64=$*

.tools/python-%: | .venv/installed-dev
	$(FROM_CONDA_FORGE) --platform $(call conda_platform,$*) python=3.12 libstdcxx

.tools/java-%: | .venv/installed-dev
	$(FROM_CONDA_FORGE) openjdk=$*

.tools/go: | .venv/installed-dev
	$(FROM_CONDA_FORGE) go-nocgo

# Go comes with pprof's source, and builds it with no network.
.tools/pprof: | .tools/go
	GOCACHE=$(CURDIR)/.tools/go/cache GOTOOLCHAIN=local GOPROXY=off .tools/go/bin/go build -o $@ cmd/pprof

.tools/patchelf .tools/geckodriver: | .venv/installed-dev
	$(FROM_CONDA_FORGE) $(@F)

.tools/suites/installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.13.0 numpy onnxruntime pyarrow polars pytest hypothesis
	@touch $@

.tools/minilm.onnx: | .venv/installed
	mkdir -p .tools && cp "$$(HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -c \
	  'from leakhunt._internal.workflows.starting.demo import download_model; print(download_model())')/onnx/model.onnx" $@

# Debian 13's, since in Debian 12's a forked child can hang when it starts a thread.
.tools/qemu-user: APT = apt-get -qq -o Dir::Etc::sourcelist=$$PWD/sources.list \
	-o Dir::Etc::sourceparts=/dev/null -o Dir::State::lists=$$PWD/lists -o Dir::Cache=$$PWD
.tools/qemu-user:
	rm -rf $@.partial && mkdir -p $@.partial/lists/partial && cd $@.partial && \
	  echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]' \
	    'http://deb.debian.org/debian trixie main' > sources.list && \
	  $(APT) update && $(APT) download qemu-user
	dpkg -x $@.partial/qemu-user_*.deb $@ && rm -r $@.partial

# Unpacked and not installed, so that no service is started.
.tools/prometheus:
	apt-cache show $(@F) >/dev/null 2>&1 || apt-get update -qq
	mkdir -p .tools && cd .tools && apt-get download -qq $(@F)
	dpkg -x $@_*.deb $@ && rm $@_*.deb

clean:
	rm -rf .venv .tools allocators/build dist
