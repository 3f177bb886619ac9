"""The config keys of the run log and of the traffic figures."""

from rollout_worker.config.values import Section


class RunLogConfig(Section):
    pass


class TrafficConfig(Section):
    pass
