"""What is run on which system, and the ratios that Purra should reach."""

from dataclasses import dataclass, field, replace

# A system's module in systems/, its variant, and its pins in peers/ if it is a peer.
SYSTEMS = {
    "Purra": ("purra_runtime", "memory", None),
    "Purra, SQLite": ("purra_runtime", "sqlite", None),
    "Purra, HTTP": ("purra_runtime", "http", None),
    "Floor": ("floor", "memory", None),
    "Floor, SQLite": ("floor", "sqlite", None),
    "Agno": ("agno_runtime", "memory", "agno"),
    "Agents SDK": ("openai_agents_runtime", "memory", "openai_agents"),
    "LangGraph": ("langgraph_runtime", "memory", "langgraph"),
    "LangGraph, custom stream": ("langgraph_runtime", "custom", "langgraph"),
    "LangGraph, SQLite": ("langgraph_runtime", "sqlite", "langgraph"),
    "LangGraph, SQLite deltas": ("langgraph_runtime", "delta", "langgraph"),
    "pydantic-ai": ("pydantic_ai_runtime", "memory", "pydantic_ai"),
    "pydantic-ai, DBOS": ("pydantic_ai_runtime", "dbos", "pydantic_ai"),
    "openai client, aiohttp": ("openai_client", "aiohttp", "openai"),
    "openai client": ("openai_client", "http", "openai"),
}
IN_MEMORY = "Agno", "Agents SDK", "LangGraph", "pydantic-ai"
STREAMING = *IN_MEMORY, "LangGraph, custom stream"
LANGGRAPH = "LangGraph, SQLite", "LangGraph, SQLite deltas"
DURABLE = *LANGGRAPH, "pydantic-ai, DBOS"


@dataclass(frozen=True)
class Cell:
    """One system on one workload. `size` overrides the workload's options."""

    system: str
    size: dict = field(default_factory=dict)
    once: bool = False  # too slow to repeat
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.system + self.suffix

    @property
    def peer(self) -> str | None:
        return SYSTEMS[self.system][2]


@dataclass(frozen=True)
class Target:
    """The best median of `figure` among the cells `over`, divided by that of the cell `under`."""

    claim: str
    figure: str
    over: tuple[str, ...]
    under: str | None
    at_least: float = 0
    at_most: float = float("inf")


@dataclass(frozen=True)
class Workload:
    title: str
    options: dict
    cells: list[Cell]
    targets: list[Target]
    # The first is the one that is drawn. Wall time, CPU time and memory are always reported.
    figures: tuple[str, ...]
    served: bool = False

    def options_for(self, cell: Cell, small: bool) -> dict:
        options = {"runs": 1, "turns": 0, "deltas": 1} | self.options | cell.size
        if small:
            # 100 turns are the fewest that give a first 50 and a last 50.
            most = {"runs": 3, "turns": 100, "deltas": 200}
            options |= {key: min(options[key], most[key]) for key in most}
        return options

    def without_peers(self) -> "Workload":
        return replace(self, cells=[cell for cell in self.cells if not cell.peer])


def sized(runs: dict[str, int]) -> list[Cell]:
    """Slower systems make fewer Runs, and are compared by the time of a call."""
    return [Cell(system, {"runs": count}) for system, count in runs.items()]


OURS = "Purra, SQLite"
LONGER = Cell(OURS, {"turns": 5000}, suffix=", 5,000 turns")
WIDER = Cell(OURS, {"runs": 5000}, suffix=", 5,000 Runs")

WORKLOADS = {
    "memory": Workload(
        "Runs of 10 tool turns, in memory",
        {"turns": 10},
        sized({"Purra": 200, "Floor": 200, "Agno": 200})
        + sized({"Agents SDK": 40, "LangGraph": 40, "pydantic-ai": 20}),
        [Target("Times as fast as Agno", "call_ms", ("Agno",), "Purra", at_least=2.5)],
        ("call_ms",),
    ),
    "sqlite": Workload(
        "Runs of 10 tool turns, on SQLite",
        {"turns": 10},
        sized({OURS: 100, "Floor, SQLite": 100})
        + sized(dict.fromkeys(LANGGRAPH, 15) | {"pydantic-ai, DBOS": 8}),
        [
            Target(
                "Times as fast as LangGraph at its best", "call_ms", LANGGRAPH, OURS, at_least=6
            ),
            Target("Or over the floor", "call_ms", (OURS,), "Floor, SQLite", at_most=1.2),
        ],
        ("call_ms",),
    ),
    "long": Workload(
        "One Run of 500 turns, on SQLite",
        {"turns": 500},
        [Cell(OURS), LONGER, Cell("Floor, SQLite"), *(Cell(it, once=True) for it in DURABLE)],
        [
            Target("Last 50 turns over first 50", "late_over_early", (OURS,), None, at_most=1.3),
            Target("The same at 5,000 turns", "late_over_early", (LONGER.name,), None, at_most=1.3),
            Target("The smallest peer's file over Purra's", "file_mb", DURABLE, OURS, at_least=2),
        ],
        ("call_ms", "late_over_early", "file_mb"),
    ),
    "deltas": Workload(
        "20,000 deltas; on SQLite, each is committed before it is seen",
        {"deltas": 20_000, "streams": True},
        [Cell(it) for it in (OURS, "Floor, SQLite", *STREAMING)],
        [Target("Times as fast as the fastest peer", "wall_s", STREAMING, OURS, at_least=1)],
        ("wall_s", "deltas_per_s"),
    ),
    "concurrent": Workload(
        "500 concurrent Runs on SQLite, 3 turns, a 20 ms model",
        {"runs": 500, "together": True, "turns": 3, "latency_s": 0.02},
        [Cell(OURS), WIDER, Cell("Floor, SQLite"), *(Cell(it, once=True) for it in LANGGRAPH)],
        [
            Target("Times as fast as LangGraph", "wall_s", LANGGRAPH, OURS, at_least=30),
            Target("LangGraph's memory over Purra's", "peak_mib", LANGGRAPH, OURS, at_least=2),
            Target("5,000 Runs over 500, in time", "wall_s", (WIDER.name,), OURS, at_most=12),
        ],
        ("wall_s",),
    ),
    "http": Workload(
        "500 concurrent streams from a loopback HTTP server",
        {"runs": 500, "together": True, "deltas": 100},
        [Cell("Purra, HTTP"), Cell("openai client"), Cell("openai client, aiohttp")],
        [Target("Their CPU over Purra's", "cpu_s", ("openai client",), "Purra, HTTP", at_least=1)],
        ("cpu_s",),
        served=True,
    ),
    "import": Workload(
        "Import, and build an agent",
        {"cold": True},
        [Cell(it) for it in ("Purra", "Floor", *IN_MEMORY)],
        [Target("Times as fast as Agno, in CPU", "cpu_s", ("Agno",), "Purra", at_least=3.1)],
        ("cpu_s", "own_cpu_s"),
    ),
}
