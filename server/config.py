"""Settings: the TOML file of `--config`, and the `warmline` field of a request."""

import os
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import re2
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from warmline.server.names import checked_name
from warmline.server.turn import Mode, PrefixMode, RequestError

_LOOKUPS = ("read", "view", "open", "fetch", "get", "list", "search", "grep", "glob", "find")
_KEYWORDS = ("prefix", "speculate", "mode", "on", "notes")  # the keys that take one of a few words


def _workspace_name(name: str) -> str:
    try:
        return name and checked_name(name)
    except RequestError as refusal:
        raise ValueError(refusal) from None


@lru_cache(256)
def compiled(pattern: str) -> Any:
    """A pattern of `volatile`. RE2 takes time in proportion to the text, whoever wrote the pattern."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(f"(?m){pattern}", options)
    except re2.error as error:
        raise ValueError(f"{pattern[:80]!r} is not in RE2's syntax: {error.args[0].decode()}") from None


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    """When a file is validated, its path is the context."""
    return (info.context.parent if info.context else Path()) / path.expanduser()


BesideConfig = Annotated[Path, AfterValidator(_beside_config)]
Pattern = Annotated[
    str, Field(min_length=1, max_length=1024), AfterValidator(lambda text: compiled(text) and text)
]
Patterns = Annotated[list[Pattern], Field(max_length=32)]
Placement = Literal["in_result", "after_result", "before_call"]  # of a note in a tool loop
SpeculateMode = Literal["auto", "on", "off"]
WorkspaceName = Annotated[str, AfterValidator(_workspace_name)]  # empty for none


class Section(BaseModel):
    """A table of settings. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, given: Any, info: ValidationInfo) -> Any:
        """In a file, that is. The names that the user chose are values, or keys of a plain dict."""
        if not isinstance(info.context, Path) or not isinstance(given, dict):
            return given
        folded = {}
        for spelled, value in given.items():
            if (key := spelled.lower()) in folded:
                raise ValueError(f"{key} is given twice")
            folded[key] = value.lower() if key in _KEYWORDS and isinstance(value, str) else value
        return folded


class Rule(Section):
    """A rule that narrows the tools. An entry is a name, a pattern such as `browser_*`, or `@group`."""

    allow: list[str] | None = None
    deny: list[str] = Field(default_factory=list)
    mode: Mode | None = None


class ToolPolicy(Rule):
    """A rule, and perhaps a state machine: `[tools]`, or a request's `warmline.tools`."""

    machine: "str | Machine | None" = None  # by its name, or defined here


class Transition(Section):
    """An event that moves a state machine."""

    on: Literal["user", "reply", "call", "result", "success", "failure"]
    tools: list[str] = Field(default_factory=lambda: ["*"])
    to: str


class MachineState(Rule):
    """A state's rule, and the ways out of it."""

    next: list[Transition] = Field(default_factory=list)


class Machine(Section):
    """A state machine that decides the mask from a history."""

    start: str
    states: dict[str, MachineState]


ToolPolicy.model_rebuild()


class ContextSettings(Section):
    """`[context]`, or a request's `warmline.context`. Its presence turns reduction on."""

    enabled: bool = True
    window: int | None = Field(default=None, ge=1000)
    compact_at: float = Field(default=0.7, gt=0, le=1)
    summarise_at: float = Field(default=0.92, gt=0, le=1)
    result_tokens: int = Field(default=20_000, ge=100)
    read_tokens: int = Field(default=2000, ge=50)
    max_steps: int = Field(default=8, ge=0, le=64)
    recite_every: int = Field(default=5, ge=0)
    vary: bool = False
    refetchable: list[str] = Field(
        default_factory=lambda: [f"*{word}*" for word in _LOOKUPS] + ["cat", "ls"], max_length=256
    )


class Options(Section):
    """The `warmline` field of a request."""

    prefix: PrefixMode | None = None
    tools: ToolPolicy = ToolPolicy()
    context: ContextSettings | None = None
    workspace: WorkspaceName | None = None
    fork_tool: bool | None = None
    volatile: Patterns = Field(default_factory=list)


class PlannerSettings(Section):
    """The table `[planner]`."""

    ledger_mb: int = Field(default=512, gt=0)
    responses_mb: int = Field(default=256, gt=0)
    parents_mb: int = Field(default=256, gt=0)
    prefill_ahead: bool = True
    note_tokens: int = Field(default=4096, ge=0)
    notes: Placement | None = None
    volatile: Patterns = Field(default_factory=list)
    refloat_tokens: int = Field(default=2048, ge=0)


class SchedulerSettings(Section):
    """The table `[scheduler]`."""

    max_wait_s: float | None = Field(default=None, ge=0)
    breakpoint_share: float = Field(default=0.5, ge=0, le=1)
    prefill_chunk: int | None = Field(default=None, gt=0)


class DiskSettings(Section):
    """The table `[disk]`."""

    size_gib: float = Field(default=0, ge=0, lt=1 << 20)
    folder: BesideConfig | None = None

    @property
    def turn_bytes(self) -> int:
        """A token's text and its id take a thousandth of its keys and values, or less."""
        return int(self.size_gib * (1 << 30)) // 50

    @property
    def block_bytes(self) -> int:
        return 49 * self.turn_bytes


class MaskSettings(Section):
    """The table `[mask]`."""

    max_calls: int = Field(default=16, gt=0)
    on_device: bool = False
    end_loops: bool = True


class StoreSettings(Section):
    """The table `[store]`."""

    quota_mb: float = Field(default=1024, gt=0, allow_inf_nan=False)
    expiry_days: float = Field(default=7, gt=0, allow_inf_nan=False)
    shared: bool = False  # with other replicas


class WorkspaceSettings(Section):
    """The table `[workspaces]`."""

    quota_mb: float = Field(default=64, gt=0, allow_inf_nan=False)
    writable: bool = True
    recite_every: int = Field(default=5, ge=0)


class ServerSettings(Section):
    """The table `[server]`."""

    max_requests: int = Field(default=2048, gt=0)
    self_test: bool = True
    allowed_hosts: list[str] = Field(default_factory=list)
    private_media: bool = False
    operator_keys_file: BesideConfig | None = None
    trust_kv_transfer: bool = False


class TenantSettings(Section):
    """A tenant with a name, from `[tenants]`."""

    keys_file: BesideConfig
    former_key_env: str = ""  # holds the `--api-key` whose data it takes over
    trust_kv_transfer: bool = False


class InspectorSettings(Section):
    """The table `[inspector]`."""

    prompts: bool = True
    memory_mb: int = Field(default=128, gt=0)


class BackendSettings(Section):
    """Another server, from `[backends]`."""

    url: str = Field(pattern=r"^https?://[^/\s]")
    model: str
    api_key_env: str = ""
    context: int | None = Field(default=None, ge=1000)
    timeout_s: float = Field(default=600, gt=0)
    vllm: bool = False


class Routes(Section):
    """The table `[routes]`. Each value is the name of a backend."""

    summaries: str = ""
    forks: str = ""
    models: dict[str, str] = Field(default_factory=dict)


class Config(Section):
    """The whole config file."""

    prefix: PrefixMode = "auto"
    speculate: SpeculateMode = "auto"
    workspace: WorkspaceName = ""
    fork_tool: bool = False
    tools: ToolPolicy = ToolPolicy()
    groups: dict[str, list[str]] = Field(default_factory=dict)
    machines: dict[str, Machine] = Field(default_factory=dict)
    server: ServerSettings = ServerSettings()
    inspector: InspectorSettings = InspectorSettings()
    planner: PlannerSettings = PlannerSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    disk: DiskSettings = DiskSettings()
    mask: MaskSettings = MaskSettings()
    context: ContextSettings | None = None
    store: StoreSettings = StoreSettings()
    workspaces: WorkspaceSettings = WorkspaceSettings()
    backends: dict[str, BackendSettings] = Field(default_factory=dict)
    routes: Routes = Routes()
    tenants: dict[str, TenantSettings] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, patterns in self.groups.items():
            if any(pattern.startswith("@") for pattern in patterns):
                raise ValueError(f"groups.{name}: a group can't hold another group")
        self.check_policy(self.tools, "tools")
        for name, machine in self.machines.items():
            self._check_machine(machine, f"machines.{name}")
        jobs = {job: name for job in ("summaries", "forks") if (name := getattr(self.routes, job))}
        for place, name in (
            jobs | {f"models.{key}": name for key, name in self.routes.models.items()}
        ).items():
            if name not in self.backends:
                raise ValueError(f"routes.{place}: there is no backend {name!r}")
        return self

    def check_policy(self, policy: ToolPolicy, place: str) -> None:
        self._check_groups([*(policy.allow or ()), *policy.deny], place)
        if isinstance(policy.machine, Machine):
            self._check_machine(policy.machine, f"{place}.machine")
        elif policy.machine is not None and policy.machine not in self.machines:
            raise ValueError(f"{place}.machine: there is no machine {policy.machine!r}")

    def _check_groups(self, patterns: list[str], place: str) -> None:
        for pattern in patterns:
            if pattern.startswith("@") and pattern[1:] not in self.groups:
                raise ValueError(f"{place}: there is no group {pattern[1:]!r}")

    def _check_machine(self, machine: Machine, place: str) -> None:
        if machine.start not in machine.states:
            raise ValueError(f"{place}.start: there is no state {machine.start!r}")
        for name, state in machine.states.items():
            here = f"{place}.states.{name}"
            self._check_groups([*(state.allow or ()), *state.deny], here)
            if state.mode == "required" and state.allow == []:
                raise ValueError(f"{here}: a call is required, but no tool is allowed")
            for index, move in enumerate(state.next):
                self._check_groups(move.tools, f"{here}.next[{index}].tools")
                if move.to not in machine.states:
                    raise ValueError(f"{here}.next[{index}].to: there is no state {move.to!r}")
                if move.on in ("user", "reply") and move.tools != ["*"]:
                    raise ValueError(f"{here}.next[{index}].tools: a {move.on!r} event has no tool")
        reached = [machine.start]
        for name in reached:
            reached += {move.to for move in machine.states[name].next}.difference(reached)
        if unreached := sorted(machine.states.keys() - set(reached)):
            raise ValueError(f"{place}.states.{unreached[0]}: no transition leads to this state")


def describe(error: ValidationError, root: str = "") -> str:
    """The deepest complaint as `place: problem`. Those of a union's other branches are mostly noise."""
    problem = max(error.errors(), key=lambda entry: len(entry["loc"]))
    place = root
    for step in problem["loc"]:
        if isinstance(step, int):
            place += f"[{step}]"
        elif "[" not in step and step not in (
            "str",
            "Machine",
        ):  # pydantic names a union's branch in the path
            place += f".{step}"
    text = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return ": ".join(filter(None, [place.lstrip("."), text.removeprefix("Value error, ")]))


def data_folder(given: Path | None) -> Path:
    return given or Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "warmline")


def load_config(path: Path | None) -> Config:
    """Raises ValueError with the file and the place in it."""
    if path is None:
        return Config()
    try:
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")), context=path)
    except ValidationError as error:
        raise ValueError(f"{path}: {describe(error)}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
