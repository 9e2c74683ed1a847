#!/usr/bin/env bash
# Runs tests on a GPU under each of compute-sanitizer's tools, side by side.
#
#   sanitize.sh [FOLDER FOR LOGS [PYTEST'S ARGUMENTS]]
#
# By default those are all op tests and two whole engines. Exits with 1 if a test fails or a tool
# reports an error. racecheck's reports count only in Tandem's own kernels, since cuBLASLt's have some.
set -u
cd "$(dirname "$0")/../.."
logs=${1:-$(mktemp -d)}
tests=("${@:2}")
if ((${#tests[@]} == 0)); then
  # Only those two files have kernels of their own under --deterministic.
  tests=(-k 'not portable and (not deterministic or test_attention or test_fused_matmul)'
    tests/ops 'tests/models/families/test_agreement.py::test_random_model_agrees[qwen3]'
    tests/models/test_mtp.py::test_a_head_that_is_always_right_has_every_draft_accepted)
fi

declare -A jobs options=(
  # cuda-bindings looks for functions with driver calls that may fail.
  [memcheck]='--error-exitcode 1 --report-api-errors no'
  # No --kernel-name filter: it crashes in some cuBLASLt kernels when it is told to skip them.
  [racecheck]='--print-limit 0'
  [synccheck]='--error-exitcode 1'
  [initcheck]='--error-exitcode 1'
)
mkdir -p "$logs"
for tool in "${!options[@]}"; do
  compute-sanitizer --tool "$tool" ${options[$tool]} \
    python -m pytest -q -p no:cacheprovider "${tests[@]}" >"$logs/$tool.log" 2>&1 &
  jobs[$tool]=$!
done
status=0
for tool in "${!jobs[@]}"; do
  wait "${jobs[$tool]}" || status=1
  echo "$tool: $(grep -hE 'SUMMARY| (passed|failed)' "$logs/$tool.log" | tr '\n' ' ')"
done
races=$(grep -c 'Race reported .*tandem::' "$logs/racecheck.log") && status=1
echo "Races in Tandem's kernels: $races. Logs are in $logs"
exit $status
