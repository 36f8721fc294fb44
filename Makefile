PYTHON ?= python3
BIN := .venv/bin
BENCH ?= speed growth checkpoints recovery resilience scale cloud data finetuning monitoring scripts frameworks models mixtures
# The GPU targets install nothing. They take .venv if it is there, and else the Python at hand.
GPU_PYTHON ?= PYTHONPATH=$(CURDIR):$$PYTHONPATH $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -u
CUDA_TORCH ?= 2.13.0
CUDA_SITE ?= .venv/cuda-$(CUDA_TORCH)

.PHONY: run setup downloads lint test test-all test-compat test-models test-scripts test-browser test-examples test-tools test-site test-slurm test-cloud test-null-gpu test-gpu soak bench bench-gpu

run: setup # make run ARGS='parallel=fsdp launcher.procs_per_node=2'
	@$(BIN)/keepstep run $(ARGS)

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

downloads: $(CUDA_SITE) .venv/servers .venv/transformers-4 # what the tests need beyond .venv

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

test-all: # needs all that the others do
	$(MAKE) test test-compat test-models test-scripts test-browser test-examples test-tools test-null-gpu test-site test-slurm test-cloud ARGS='--slow $(ARGS)'

test-compat: setup # runs that an earlier release has started
	$(BIN)/pytest -m compat tests/compat --numprocesses 2 $(ARGS)

test-models: setup
	$(BIN)/pytest -m models --numprocesses 2 --dist worksteal $(ARGS)

test-scripts: setup
	$(BIN)/pytest -m scripts --numprocesses 3 --dist worksteal $(ARGS)

test-browser: setup # needs Chromium
	$(BIN)/pytest -m browser $(ARGS)

.venv/lm-eval: | setup # apart, since with its SciPy and scikit-learn every import of transformers is slower
	$(PYTHON) -m venv $@
	echo $(CURDIR)/.venv/lib/*/site-packages >$$(echo $@/lib/*/site-packages)/outer.pth
	$@/bin/pip install --quiet --no-compile --constraint constraints.txt lm-eval

.venv/transformers-4: | setup # much serving software still has it, and must load our exports
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-compile transformers==4.57.6 jinja2

test-examples: setup .venv/transformers-4 $(if $(findstring --slow,$(ARGS)),.venv/lm-eval) # downloads a model of 270 MB
	$(BIN)/pytest -m examples --numprocesses 2 $(ARGS)

# Other trainers pin their own libraries. Beside a CPU build of torch, the compiled parts of torchvision and torchaudio do not load.
.venv/llamafactory: | setup # it imports torchaudio, and its PEFT refuses our torchao
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-compile torch==2.13.0 llamafactory==0.9.5 transformers==5.6.0
	$@/bin/pip install --quiet --no-compile --editable .
	$@/bin/pip uninstall --quiet --yes torchao torchvision
	rm $@/lib/*/site-packages/torchaudio/lib/*.so

.venv/axolotl: | setup
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-compile torch==2.13.0 axolotl==0.19.0
	$@/bin/pip install --quiet --no-compile --editable .

test-tools: setup .venv/llamafactory .venv/axolotl # downloads a tokenizer
	$(BIN)/pytest -m tools tests/test_tools.py $(ARGS)

test-site: setup # needs root
	$(BIN)/pytest -m site --numprocesses 3 --dist worksteal $(ARGS)

test-slurm: setup # needs root
	$(BIN)/pytest -m slurm --numprocesses 3 --dist worksteal $(ARGS)

.venv/servers: | setup # needs micromamba
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --override-channels --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd seaweedfs=4.18

test-cloud: setup .venv/servers
	$(BIN)/pytest -m 'kubernetes or s3' tests/kube tests/remote --numprocesses 3 --dist worksteal $(ARGS)

$(CUDA_SITE): | setup # torch's CUDA wheel. === keeps pip from taking a CPU build, such as 2.13.0+cpu.
	$(BIN)/pip install --quiet --no-compile --target $@ 'torch===$(CUDA_TORCH)'

test-null-gpu: setup $(CUDA_SITE) # needs gcc
	$(BIN)/python -m tests.null_gpu $(CUDA_SITE) $(BIN)/pytest tests/null_gpu -m null_gpu --numprocesses 2 --dist worksteal $(ARGS)

test-gpu:
	$(GPU_PYTHON) -m pytest -v --slow -m gpu tests/gpu tests/keepstep/checkpoint/test_snapshot.py tests/scripts/test_overlap.py $(ARGS)

soak: setup # needs root. make soak ARGS='--faults 50 --seed 7', or --minutes 480
	$(BIN)/python -m tests.soak $(ARGS)

.venv/torchft: | setup # apart, since it needs an older OpenTelemetry than wandb does
	$(BIN)/pip install --quiet --target $@ --no-deps torchft==0.2.0
	$(BIN)/pip install --quiet --target $@ --no-warn-conflicts 'opentelemetry-exporter-otlp-proto-http<1.40'

bench: setup .venv/torchft .venv/servers
	status=0; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

bench-gpu: # needs an H100
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)
