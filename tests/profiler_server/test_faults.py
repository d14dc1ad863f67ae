import pytest

from tests.support.fault_run import fault_run


@pytest.mark.slow
def test_no_job_is_lost_or_doubled_while_everything_is_killed(database_url, request):
    postgres = request.getfixturevalue("postgres") if "postgresql" in database_url else None
    happened = fault_run(database_url, postgres, jobs=200, agents=10, pause_s=2, rounds=4)
    assert happened["jobs"] == 200 and happened["servers killed"] and happened["agents killed"]
