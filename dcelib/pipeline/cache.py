"""Stages that are computed on demand, and reused while the settings that they read are unchanged."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from dcelib.errors import Diagnostic
from dcelib.settings import Settings
from dcelib.study import AcquisitionValue

logger = logging.getLogger(__name__)


@dataclass
class Record:
    """A stage's value, with the dependencies and findings of that stage and of all stages before it."""

    value: Any = None
    dependencies: set[str] = field(default_factory=set)  # names of settings
    diagnostics: list[Diagnostic] = field(default_factory=list)
    used: dict[str, AcquisitionValue] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        return [item.message for item in self.diagnostics if item.severity != "info"]

    def merge(self, other: Record) -> None:
        self.dependencies |= other.dependencies
        self.diagnostics = list(dict.fromkeys(self.diagnostics + other.diagnostics))
        self.used |= other.used


_current_record: ContextVar[Record | None] = ContextVar("current_record", default=None)


def get_current_record() -> Record:
    """Return the record of the stage being computed; outside any stage, a temporary one."""
    return _current_record.get() or Record()


def record_diagnostics(*diagnostics: Diagnostic) -> None:
    """Attach `diagnostics` to the stage being computed."""
    get_current_record().diagnostics.extend(diagnostics)


def record_value[Value](name: str, value: Value, source: str) -> Value:
    """Record that the stage being computed used an acquisition value, and return that value."""
    get_current_record().used[name] = AcquisitionValue(value, source)
    return value


class StageCache:
    """Holds the settings and the finished stages. A stage reads its settings through `get_setting`."""

    def __init__(self, settings: Settings, objects: dict[str, Any]) -> None:
        self.settings = settings
        self._objects = objects  # arrays, images and studies given in place of paths
        self._records: dict[str, Record] = {}

    def get_setting(self, name: str) -> Any:
        """Return a setting, or the object given in place of its path, and record the dependency."""
        get_current_record().dependencies.add(name)
        return self._objects.get(name, getattr(self.settings, name))

    def reuse_stages(self, other: StageCache) -> None:
        """Adopt each stage of `other` that these settings would compute in the same way."""
        changed = {
            name
            for name, value in self.settings
            if value != getattr(other.settings, name)
            or self._objects.get(name) is not other._objects.get(name)
        }
        self._records |= {
            name: record
            for name, record in other._records.copy().items()
            if not record.dependencies & changed
        }


class stage[Value]:
    """Like `functools.cached_property`, but it records which settings the method read."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, owner: StageCache | None, _: Any = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        name = self.compute.__name__
        record = owner._records.get(name)
        if record is None:
            logger.debug("Computing %s", name)
            record = Record()
            token = _current_record.set(record)
            try:
                record.value = self.compute(owner)
            finally:
                _current_record.reset(token)
                # A caller that catches the error depends on the settings that caused it.
                get_current_record().dependencies |= record.dependencies
            owner._records[name] = record
        get_current_record().merge(record)
        return record.value
