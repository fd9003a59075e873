"""gpt-oss's keys."""

from forerun.models.fields import Fields
from forerun.models.gguf.configs.keys import Config, Stored, dense, experts


def gpt_oss(keys: Fields, stored: Stored) -> Config:
    config = dense(keys, stored) | experts(keys)
    if config["rope_parameters"]["rope_type"] == "yarn":
        # Older files lack the key, and the published models do not truncate.
        config["rope_parameters"]["truncate"] = keys.flag("rope.scaling.yarn_truncate")
    return config | {"sliding_window": keys.size("attention.sliding_window")}
