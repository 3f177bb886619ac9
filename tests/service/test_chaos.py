from tests.support.chaos import Chaos


async def test_the_promises_hold_among_faults_and_kills(tmp_path):
    report = await Chaos(tmp_path, groups=500, kills=3, seed=1).run()

    assert report.statuses["delivered"] > 250
    assert {"failed", "cancelled"} <= report.statuses.keys()
    assert {"kills", "hangs", "server errors", "aborts", "leases abandoned"} <= report.events.keys()
