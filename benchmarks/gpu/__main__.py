"""Times the standard workloads through vLLM and through Tandem, with and without --deterministic.

python -m benchmarks.gpu [--vllm VENV/bin/python] [--shapes llama-8b qwen3-0.6b] [--together]

It takes the options of benchmarks.gpu.throughput, with other defaults.
"""

import sys

from benchmarks.gpu import throughput

SHAPES = ["llama-8b", "qwen3-0.6b", "llama-1b", "ernie-21b", "latent-2b"]

if __name__ == "__main__":
    throughput.main(__doc__, shapes=SHAPES, vllm=[sys.executable], deterministic_cost=True)
