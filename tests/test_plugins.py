"""The suite's own pytest plugins: which tests may skip, and in which pass and order they run."""

import pytest

from tests.helpers import shared_cluster, skip_policy, two_passes

SKIPS = {
    "call": "def test(): pytest.skip('no frobnicator')",
    "marker": "@pytest.mark.skipif(True, reason='no frobnicator')\ndef test(): pass",
    "fixture": "@pytest.fixture\ndef tool(): pytest.skip('no frobnicator')\ndef test(tool): pass",
    "import in a test": "def test(): pytest.importorskip('frobnicator')",
    "import at collection": "pytest.importorskip('frobnicator')\ndef test(): pass",
    "unmarked GPU test": "def test(): pytest.skip('needs a GPU, or a frobnicator')",
}
GPU_TESTS = """
@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request): return request.param
def test_by_parameter(device): pass
@pytest.mark.gpu
def test_by_decorator(): pass
"""


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, in_ci, has_gpu=False):
        monkeypatch.setenv("TANDEM_CI", "1" if in_ci else "")
        monkeypatch.setattr(skip_policy, "has_gpu", lambda: has_gpu)
        pytester.makepyfile(test_example=f"import pytest\n{source}")
        return pytester.runpytest_inprocess("--strict-markers", plugins=[skip_policy])

    return run


@pytest.mark.parametrize("kind", SKIPS)
def test_a_skip_stays_one_outside_ci(run_pytest, kind):
    run_pytest(SKIPS[kind], in_ci=False).assert_outcomes(skipped=1)


@pytest.mark.parametrize("kind", SKIPS)
def test_in_ci_a_skip_fails_the_run_and_gives_its_reason(run_pytest, kind):
    result = run_pytest(SKIPS[kind], in_ci=True)
    assert result.parseoutcomes() in ({"failed": 1}, {"errors": 1})
    assert result.ret in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
    result.stdout.fnmatch_lines(["*frobnicator*test_example.py:*", "In CI only tests marked gpu*"])


@pytest.mark.parametrize("in_ci", [False, True])
@pytest.mark.parametrize(("has_gpu", "skipped"), [(False, 2), (True, 0)])
def test_gpu_tests_skip_only_for_lack_of_a_gpu(run_pytest, in_ci, has_gpu, skipped):
    run_pytest(GPU_TESTS, in_ci, has_gpu).assert_outcomes(passed=3 - skipped, skipped=skipped)


def test_with_a_gpu_the_marker_excuses_no_skip(run_pytest):
    source = f"@pytest.mark.gpu\n{SKIPS['call']}"
    run_pytest(source, in_ci=True, has_gpu=True).assert_outcomes(failed=1)


def test_an_expected_failure_is_not_a_skip(run_pytest):
    source = "@pytest.mark.xfail\ndef test(): assert False"
    run_pytest(source, in_ci=True).assert_outcomes(xfailed=1)


@pytest.fixture
def collect(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*arguments):
        plugins = [shared_cluster, two_passes]
        recorder = pytester.inline_run("--collect-only", *arguments, plugins=plugins)
        return [item.nodeid for item in recorder.getcall("pytest_collection_finish").session.items]

    return run


def test_files_that_use_the_shared_cluster_run_last_whole_and_in_order(
    pytester, monkeypatch, collect
):
    monkeypatch.setattr(shared_cluster, "TESTS", pytester.path)
    monkeypatch.setattr(shared_cluster, "FILE_ORDER", ("test_c.py", "test_b.py"))
    user = "def test_with(shared_server): pass\ndef test_without(): pass"
    pytester.makepyfile(test_a=user, test_b=user, test_c=user, test_d="def test(): pass")
    users = [f"test_{file}.py::test_{name}" for file in "cba" for name in ("with", "without")]
    assert collect() == ["test_d.py::test", *users]
    assert collect("-m", "serial") == users
    assert collect("-m", "not serial") == ["test_d.py::test"]


def test_a_worker_has_the_files_with_a_timeout_of_their_own_first(pytester, collect):
    slow = "import pytest\ndef test_1(): pass\n@pytest.mark.timeout(900)\ndef test_2(): pass"
    pytester.makepyfile(test_a="def test(): pass", test_b=slow)
    pytester.makeini("[pytest]\nmarkers = timeout")
    short, long = ["test_a.py::test"], ["test_b.py::test_1", "test_b.py::test_2"]
    assert collect() == short + long
    pytester.makeconftest("def pytest_configure(config): config.workerinput = {}")
    assert collect() == long + short


def test_the_order_names_files_that_use_the_shared_cluster():
    for name in shared_cluster.FILE_ORDER:
        assert "shared_server" in (shared_cluster.TESTS / name).read_text()
