# `make demo` and `make test` each set up .venv first; `make setup` does only that.
# LIDAR_SEG_DATA=DIR adds the tests on real scans: see docs/development.md.

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
ROS_PACKAGES := rclpy rmw-fastrtps-cpp diagnostic-msgs nav-msgs sensor-msgs std-srvs visualization-msgs
JAZZY ?= build/jazzy

# With a sourced ROS 2 we use its rclpy, which needs the system's Python and packages. Otherwise we use the wheels,
# and .python-version names the latest Python that they are built for.
ifdef ROS_DISTRO
PYTHON ?= python3
VENV_OPTIONS := --system-site-packages
else
PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
ROS_WHEELS := $(addprefix ros-,$(ROS_PACKAGES))
# The wheels lack TF's and Livox's messages. Without a compiler to build them, their tests are skipped.
INTERFACES := $(if $(and $(shell command -v cmake),$(shell command -v c++)),.venv/interfaces)
endif
READY := .venv/ready-$(or $(ROS_DISTRO),wheels)-$(notdir $(PYTHON))

# ROS traffic stays on this machine, and in a network namespace of its own where one can be had.
export ROS_AUTOMATIC_DISCOVERY_RANGE := LOCALHOST
ISOLATED = $(if $(shell unshare -rn ip link set lo up 2>/dev/null && echo yes),unshare -rn sh -c 'ip link set lo up && exec "$$@"' --)

# That environment is installed without bytecode, which Python then writes for the few modules that it imports.
JAZZY_PYTEST = ROS_DISTRO=jazzy PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(CURDIR)" $(ISOLATED) $(JAZZY)/venv/bin/python -m pytest

# Tests run two at a time. These use all cores, to cover the parallel kernels and the node, and the others one core each.
MULTI_CORE_TESTS := test/common test/preprocessing test/temporal test/inference/test_segmenter.py test/ros

.PHONY: demo test lint setup test-jazzy setup-jazzy

demo: setup
	rm -rf build/demo
	$(ISOLATED) $(BIN)/lidar-seg demo -o build/demo

test: lint $(INTERFACES)
	$(ISOLATED) $(BIN)/python -m pytest -n 2 --dist loadfile $(MULTI_CORE_TESTS)
	NUMBA_NUM_THREADS=1 OMP_NUM_THREADS=1 $(ISOLATED) $(BIN)/python -m pytest -n 2 --dist worksteal $(addprefix --ignore=,$(MULTI_CORE_TESTS))

# The node's and spconv's tests on Python 3.12, with Jazzy's rclpy and Ubuntu 24.04's packages. Needs micromamba.
# To keep CI under 25 minutes, the slow tests of the demo and of online adaptation run only in `make test`.
test-jazzy: setup-jazzy
	$(JAZZY_PYTEST) -k spconv
	$(JAZZY_PYTEST) -n 2 --dist loadfile test/ros -k 'not triton and not online_adaptation and not demo'

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

setup: $(READY)

.venv/interfaces: $(wildcard test/ros/interfaces/*/msg/*) | $(READY)
	test/ros/interfaces/build .venv ros
	touch $@

$(READY): setup.py requirements-dev.txt
	@# An environment serves one Python, and either the ROS wheels or a sourced ROS.
	$(PYTHON) -m venv $(VENV_OPTIONS) $(if $(filter-out $@,$(wildcard .venv/ready-*)),--clear) .venv
	@# Without a GPU, a CPU build of torch saves gigabytes.
	nvidia-smi -L >/dev/null 2>&1 || $(PIP) --retries 0 --no-deps --index-url https://download.pytorch.org/whl/cpu torch || true
	$(PIP) -r requirements-dev.txt $(ROS_WHEELS)
	touch $@

setup-jazzy: $(JAZZY)/ready

$(JAZZY)/ready: $(READY)
	rm -rf $(addprefix $(JAZZY)/,system venv workspace)
	.ci/check_install jazzy $(JAZZY)
	$(JAZZY)/venv/bin/python -m pip install --quiet --no-compile '$(abspath $(JAZZY))/workspace/src/lidar_seg_ros[spconv,test]' pytest-xdist \
	  $(addprefix ros-jazzy-,$(ROS_PACKAGES))
	test/ros/interfaces/build $(JAZZY)/venv ros-jazzy
	touch $@
