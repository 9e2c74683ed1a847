"""All that a controller needs in order to run one deployed version of Tandem."""

from dataclasses import dataclass

from tandem.cluster.common.clients import WorkerClass
from tandem.cluster.controller.resources import RankResources
from tandem.core.config import ServeConfig
from tandem.engine.engine_spec import EngineSpec


@dataclass(frozen=True)
class Launch:
    worker_class: WorkerClass
    config: ServeConfig
    spec: EngineSpec
    resources: RankResources
    is_private: bool = False  # `tandem serve` has started the Ray cluster for it, and for no other

    @property
    def id(self) -> str:
        return self.resources.prefix
