"""Reading the YAML files of conf/, recipes/ and `--config-dir`."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moe.commands.composition.keys import SECTIONS, TEXT_KEYS, outside_mix
from moe.errors import UserError, require

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel carries conf/ and recipes/ inside the package; a checkout has them beside it.
ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

# Hydra's `# @package` comment, anywhere above the first key.
_HEADER = re.compile(r"(?:[ \t]*(?:[#%].*|---.*)?\n)*?(?:---)?[ \t]*#[ \t]*@package[ \t]+(\S+)")
_SWEPT = "hydra.sweeper.params"


class Folder(ConfigSource):
    """A folder of groups, each a folder of options. The main one is conf/, and has recipes/ as its group `recipe`."""

    @staticmethod
    def scheme() -> str:
        return "file"

    def load_config(self, config_path: str) -> ConfigResult:
        file, group = self._file(config_path), config_path.rpartition("/")[0]
        try:
            text = file.read_text(encoding="utf-8-sig")
            package = header[1] if (header := _HEADER.match(text)) else None
            if group == "recipe" and self.provider == "main":
                package = "_global_"
            section = package or ("" if group.startswith("recipe") else group)
            content = _parse(text, section.replace("/", ".").removeprefix("_global_").lstrip("."))
        except UnicodeDecodeError as error:
            raise UserError(f"{file} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise UserError(f"{file}, line {line}, is not valid YAML: {problem}.") from error
        except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
            raise UserError(f"Cannot read {file}: {str(error).splitlines()[0]}") from error
        return ConfigResult(self.provider, str(file), OmegaConf.create(content), {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        # `--config-dir .` may well have a folder called plugins/, and `plugins=[...]` must stay a key.
        return config_path not in TEXT_KEYS and self._locate(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        # The user's folder is searched first, and some other program's config.yaml may lie in it.
        return self._file(config_path).is_file() and (self.provider == "main" or config_path != "config")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = self._locate(config_path)
        groups = {each.name for each in [*folder.iterdir(), Path("recipe")] if self._has_group(config_path, each.name)}
        options = {file.stem for file in folder.glob("*.yaml")}
        return sorted({ObjectType.GROUP: groups, ObjectType.CONFIG: options, None: groups | options}[results_filter])

    def _has_group(self, parent: str, name: str) -> bool:
        return self.is_group(f"{parent}/{name}".lstrip("/"))

    def _locate(self, config_path: str) -> Path:
        group, _, rest = config_path.partition("/")
        return (
            ROOT / "recipes" / rest if group == "recipe" and self.provider == "main" else Path(self.path, config_path)
        )

    def _file(self, config_path: str) -> Path:
        return self._locate(config_path.removesuffix(".yaml") + ".yaml")


@functools.lru_cache(maxsize=256)  # a sweep composes each of its jobs twice
def _parse(text: str, section: str) -> Any:
    root = yaml.compose(text, yaml.SafeLoader)
    if root is None or root.tag.endswith(":null"):
        return {}
    require(isinstance(root, yaml.MappingNode), "it must hold lines of the form `key: value`.")
    # YAML's own tag keeps a name as it is written, and leaves the lines' numbers as they are.
    for start in sorted({name.start_mark.index for name in _names(root, section)}, reverse=True):
        if text[start] != "!":
            text = f"{text[:start]}!!str {text[start:]}"
    return OmegaConf.to_container(OmegaConf.create(text))


def _names(node: yaml.Node, key: str) -> Iterator[yaml.Node]:
    """The scalars in `node` that are text, whatever they look like."""
    if outside_mix(key) in TEXT_KEYS or key.startswith(f"{_SWEPT}."):
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        yield from (item for item in items if isinstance(item, yaml.ScalarNode) and not item.tag.endswith(":null"))
    elif isinstance(node, yaml.MappingNode) and (key in ("", *SECTIONS) or key.startswith(("hydra", "data.mix"))):
        for name, value in node.value:
            yield from _names(value, f"{key}.{name.value}".lstrip("."))
