PYTHON ?= python3
# PyPI's k2 is built for torch 1.13.1, and that needs an old Python.
PYTHON39 ?= $(firstword $(wildcard $(shell pyenv root 2>/dev/null)/versions/3.9.*/bin/python) python3.9)
K2 = k2==1.23.4 torch==1.13.1 torchaudio==0.13.1 lhotse==1.31.1 "numpy<2"
PYTHON312 ?= $(firstword $(wildcard $(shell pyenv root 2>/dev/null)/versions/3.12.*/bin/python) python3.12)
TORCH24 = torch==2.4.1 torchaudio==2.4.1 lhotse==1.31.1 "numpy<2"
NEMO = "nemo_toolkit[asr]==3.0.0"
DEEPSPEED = deepspeed==0.20.4
# ESPnet's own list would move NumPy and sentencepiece, so what ASR imports is listed here.
# Its collate function fails the checks of newer versions of typeguard.
ESPNET = espnet==202511
ESPNET_NEEDS = configargparse editdistance einops h5py humanfriendly hydra-core jaconv jamo==0.4.1 \
	kaldiio librosa nltk opt-einsum torch_complex "typeguard<4.5" g2p_en espnet_tts_frontend
BIN = .venv/bin
WORKERS ?= 2
# These slow tests depend on no version of torch. The second lot also runs on the oldest Python.
ONLY_NEWEST = '*/test_docs.py' '*/test_demo.py' '*/test_learning.py' '*/test_stall*'
NOT_BETWEEN = '*/test_scan*' '*/test_launche*' '*/test_report.py'
PYTEST = pytest -q -n $(WORKERS) --dist loadgroup

.PHONY: demo test test-sim test-gpu test-k2 test-torch24 test-nemo test-espnet test-deepspeed test-package lint bench soak

demo: .venv/demo.stamp
	$(BIN)/trainguard demo

test: .venv/dev.stamp
	$(BIN)/$(PYTEST)

test-sim: .venv/dev.stamp
	$(BIN)/$(PYTEST) --device sim

# It installs nothing, so that it checks the very environment in which you train.
test-gpu:
	$(PYTHON) -m pytest -q --device cuda
	PYTHONPATH=src $(PYTHON) -m benchmarks.overhead --device cuda --guards-only --sizes large small graphed \
		--first-steps 80 --seconds 50

test-torch24: .venv-torch24/test.stamp
	.venv-torch24/bin/$(PYTEST) $(addprefix --ignore-glob=,$(ONLY_NEWEST) $(NOT_BETWEEN))

test-k2: .venv-k2/test.stamp
	.venv-k2/bin/$(PYTEST) --require-k2 $(addprefix --ignore-glob=,$(ONLY_NEWEST))

test-nemo test-espnet test-deepspeed: test-%: .venv-%/test.stamp
	.venv-$*/bin/python -m $(PYTEST) tests/trainers/with_$*.py

test-package: .venv/dev.stamp
	PYTHON=$(PYTHON) bash .ci/package

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/demo.stamp
	$(BIN)/python -m benchmarks.overhead --json build/overhead.json
	$(BIN)/python -m benchmarks.phases
	$(BIN)/python -m benchmarks.long_run
	$(BIN)/python -m benchmarks.catch_rate --json build/catch.json
	$(BIN)/python -m benchmarks.plot build/overhead.json build/catch.json build/performance.png

soak: .venv/dev.stamp
	$(BIN)/$(PYTEST) tests/test_oracle.py --draws 5000 --timeout 3000
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak --scaler

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.venv-k2/test.stamp: pyproject.toml Makefile
	$(PYTHON39) -m venv .venv-k2 || { echo "Needs Python 3.9: make test-k2 PYTHON39=/path/to/python3.9"; exit 1; }
	.venv-k2/bin/pip install --quiet --upgrade pip
	.venv-k2/bin/pip install --quiet $(K2) onnx onnxruntime --editable ".[scan,demo,test]"
	touch $@

.venv-torch24/test.stamp: pyproject.toml Makefile
	$(PYTHON312) -m venv .venv-torch24 || { echo "Needs Python 3.12: make test-torch24 PYTHON312=/path/to/python3.12"; exit 1; }
	.venv-torch24/bin/pip install --quiet --upgrade pip
	.venv-torch24/bin/pip install --quiet $(TORCH24) onnx onnxruntime torchdata --editable ".[scan,demo,test,lightning]"
	touch $@

# Each of these has its own copy of what it pins, and finds torch and the rest in .venv.
SITE = -c "import sysconfig; print(sysconfig.get_path('purelib'))"
define beside_main
	$(PYTHON) -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/main.pth"
endef

.venv-nemo/test.stamp: .venv/dev.stamp Makefile
	$(beside_main)
	$(@D)/bin/python -m pip install --quiet $(NEMO)
	touch $@

.venv-espnet/test.stamp: .venv/dev.stamp Makefile
	$(beside_main)
	$(@D)/bin/python -m pip install --quiet $(ESPNET_NEEDS)
	$(@D)/bin/python -m pip install --quiet --no-deps $(ESPNET)
	touch $@

.venv-deepspeed/test.stamp: .venv/dev.stamp Makefile
	$(beside_main)
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(@D)/bin/python -m pip install --quiet $(DEEPSPEED)
	touch $@
