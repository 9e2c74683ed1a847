#!/usr/bin/env bash
# Runs the op tests and whole engines on a GPU under each of compute-sanitizer's tools, side by side.
# Exits with 1 if any reports an error. Logs go to the folder named by the argument.
set -u
cd "$(dirname "$0")/../.."
logs=${1:-$(mktemp -d)}
tests=(tests/ops 'tests/models/families/test_agreement.py::test_random_model_agrees[qwen3]'
  tests/models/test_mtp.py::test_a_head_that_is_always_right_has_every_draft_accepted)
# Only these two have kernels of their own under --deterministic.
which='not portable and (not deterministic or test_attention or test_fused_matmul)'

declare -A jobs
# No --kernel-name filter: racecheck crashes in some cuBLASLt kernels when it is told to skip them.
for tool in memcheck racecheck synccheck initcheck; do
  compute-sanitizer --tool $tool --error-exitcode 1 \
    python -m pytest -q -p no:cacheprovider -k "$which" "${tests[@]}" >"$logs/$tool.log" 2>&1 &
  jobs[$tool]=$!
done
status=0
for tool in "${!jobs[@]}"; do
  wait "${jobs[$tool]}" || status=1
  echo "$tool: $(grep -hE 'SUMMARY| (passed|failed)' "$logs/$tool.log" | tr '\n' ' ')"
done
echo "Logs are in $logs"
exit $status
