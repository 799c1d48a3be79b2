"""Finding the keys that the user has set in config files. They count as given, like those of the command line."""

from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf

from shardwright.conf.parse import flatten

_OUR_PROVIDERS = ("hydra", "main", "schema")


def written_values(hydra_config: Any) -> dict[str, Any]:
    """Return the values of the files that Hydra has composed, by their keys.

    Our presets are defaults, and so are left out. An experiment among ours may be the user's, in a checkout. Only its
    `model` keys count, since the layout of a shipped one is a suggestion that the planner must be free to change.
    """
    search_path = hydra_config.runtime.config_sources
    has_only_our_folders = all(entry.provider in _OUR_PROVIDERS for entry in search_path)
    if has_only_our_folders and not hydra_config.runtime.choices.get("exp"):
        return {}
    source_classes: list[Any] = Plugins.instance().discover(ConfigSource)
    class_by_scheme = {source_class.scheme(): source_class for source_class in source_classes}
    sources = [class_by_scheme[entry.schema](entry.provider, f"{entry.schema}://{entry.path}") for entry in search_path]
    overrides = [*hydra_config.overrides.hydra, *hydra_config.overrides.task]
    loader = GlobalHydra.instance().config_loader()

    values: dict[str, Any] = {}
    for file in loader.compute_defaults_list(hydra_config.job.config_name, overrides, RunMode.RUN).defaults:
        path = file.config_path or ""
        source = next(source for source in sources if source.available() and source.is_config(path))
        is_users_file = source.provider not in _OUR_PROVIDERS
        if is_users_file or Path(path).parts[0] == "exp":
            content: Any = OmegaConf.to_container(source.load_config(path).config)
            file_values = flatten(content, f"{file.package}." if file.package else "")
            values |= {key: value for key, value in file_values.items() if is_users_file or key.startswith("model.")}
    return values
