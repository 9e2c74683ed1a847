"""The roles of a server on GPUs, when no flag says what they should be."""

from tandem.core.config import ServeConfig

_ROLE_FLAGS = {
    *(f"{end}{role}" for end in ("", "min_", "max_") for role in ("prefill", "decode")),
    *("prefill_tensor_parallel_size", "min_remote_prefill"),
}


def with_default_roles(config: ServeConfig, gpus: int) -> tuple[ServeConfig, str]:
    """`gpus` are those that the cluster has now. Also returns any notice for the user."""
    if any(getattr(config, flag) is not None for flag in config.model_fields_set & _ROLE_FLAGS):
        return config, ""
    ranks = config.tensor_parallel_size
    most = max(config.min_actors or 1, config.max_actors or 1)
    asks_for_several = most > 1 or config.actors_per_device  # perhaps on nodes yet to come
    if asks_for_several or gpus // ranks != 1:
        return config.model_copy(update={"min_prefill": 0}), ""
    reason = (
        "two on the one GPU would take turns and hold the weights twice (--prefill 1 starts them)"
        if ranks == 1
        else f"the {gpus} GPUs hold only one group of {ranks} ranks"
    )
    notice = f"One actor runs both prompts and outputs, since {reason}."
    return config.model_copy(update={"prefill": 0}), notice
