"""The arithmetic of the kernel profile."""

from benchmarks.gpu.profile_kernels import charge


def test_a_kernel_is_charged_neither_for_its_wait_nor_for_idle_time():
    spans = [(0, 10, "first"), (2, 13, "early"), (20, 24, "first")]
    assert charge(spans) == {"first": 14_000, "early": 3_000}
