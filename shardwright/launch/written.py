"""Which keys the user has set in config files. They count as given, like those of the command line."""

from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf

from shardwright.conf.parse import flatten

_OUR_PROVIDERS = ("hydra", "main", "schema")


def written_values(details: Any) -> dict[str, Any]:
    """Return the values of the files that Hydra has composed, by their keys. `details` is Hydra's own config.

    Our presets are defaults, and so are left out. An experiment among ours may be the user's, in a checkout. Only its
    `model` keys count, since the layout of a shipped one is a suggestion that the planner must be free to change.
    """
    sources = details.runtime.config_sources
    if not details.runtime.choices.get("exp") and all(source.provider in _OUR_PROVIDERS for source in sources):
        return {}
    kinds: dict[str, Any] = {kind.scheme(): kind for kind in Plugins.instance().discover(ConfigSource)}  # type: ignore[attr-defined]
    folders = [kinds[source.schema](source.provider, f"{source.schema}://{source.path}") for source in sources]
    overrides = [*details.overrides.hydra, *details.overrides.task]
    loader = GlobalHydra.instance().config_loader()
    values: dict[str, Any] = {}
    for file in loader.compute_defaults_list(details.job.config_name, overrides, RunMode.RUN).defaults:
        path = file.config_path or ""
        folder = next(folder for folder in folders if folder.available() and folder.is_config(path))
        is_users = folder.provider not in _OUR_PROVIDERS
        if is_users or Path(path).parts[0] == "exp":
            content: Any = OmegaConf.to_container(folder.load_config(path).config)
            own = flatten(content, f"{file.package}." if file.package else "")
            values |= {key: value for key, value in own.items() if is_users or key.startswith("model.")}
    return values
