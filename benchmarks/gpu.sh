#!/usr/bin/env bash
# The tests and benchmarks that need a GPU. Run it from the repository's root.
set -euo pipefail
python -c "import torch; print(torch.cuda.get_device_name())"
python -m pytest -q -k "cuda or captured" tests/test_{training,estimators,many_runs}.py
python -m benchmarks steps stack garg
