from rollout_metrics.rolling import RollingRate


def test_the_rate_is_that_of_the_recent_window_not_of_the_lifetime():
    now = 100.0
    rate = RollingRate(10, lambda: now)
    for second in range(100, 160):
        now = float(second)
        rate.add(1000 if second < 130 else 50)
    now = 159.999

    assert round(rate.per_second()) == 50
    now = 170.0
    assert rate.per_second() == 0


def test_a_young_rate_is_not_spread_over_time_before_its_start():
    now = 100.0
    rate = RollingRate(10, lambda: now)
    rate.add(300)
    now = 103.0
    assert rate.per_second() == 100
