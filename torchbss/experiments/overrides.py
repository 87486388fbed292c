"""Hydra's command line as people type it: any path unquoted, no unknown key, and errors in one line."""

import re
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException


def quoted(argument: str) -> str:
    """An override whose values are quoted where Hydra's grammar would refuse them.

    >>> quoted("out=~/é (1),runs/b"), quoted("n_scenes=range(1,4)")
    ("out='~/é (1)',runs/b", 'n_scenes=range(1,4)')
    """
    key, equals, values = argument.partition("=")
    if argument.startswith("-") or not equals or _parses(argument):
        return argument

    def quote(match: re.Match) -> str:
        escaped = re.sub(r"(\\*)('|$)", lambda end: 2 * end[1] + (end[2] and "\\'"), match[0])
        return match[0] if _parses(f"key={match[0]}") else f"'{escaped}'"

    # Brackets make a list only round the whole value; elsewhere they are part of a name.
    mended = key + equals + re.sub(r"[^,\[\]]+" if values.startswith("[") else r"[^,]+", quote, values)
    return mended if _parses(mended) else argument


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def settings[Settings](kind: type[Settings], config: DictConfig) -> Settings:
    """The typed settings. Hydra lets `+key=value` add any key, which would then do nothing."""
    given: Any = OmegaConf.to_container(config)
    given.pop("hydra", None)
    try:
        OmegaConf.merge(OmegaConf.structured(kind), given)
    except ConfigKeyError as error:
        hint = ": a method's own keywords go under method.options" if str(error.full_key).startswith("method.") else ""
        raise ValueError(f"there is no setting {error.full_key}{hint}") from None
    return cast(Settings, OmegaConf.to_object(config))


def describe(error: BaseException) -> str:
    """One line. The type is left out of the errors that are written for users."""
    text = str(error).split("\n    full_key")[0].split("\nConfig search path")[0].split("\nSee https://")[0]
    if not isinstance(error, HydraException | OmegaConfBaseException) and type(error) is not ValueError:
        text = f"{type(error).__name__}: {text}"
    elif isinstance(error, HydraException) and isinstance(error.__cause__, OmegaConfBaseException):
        text += f": {describe(error.__cause__)}"
    return " ".join(text.split())
