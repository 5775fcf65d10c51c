"""The JSON file and the table of gpu_check.py."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gshard_moe.hardware.chips import peak_flops

Record = dict[str, Any]

# The least that we aim at on one H100. A miss is reported, and fails nothing.
GOALS = {"step_e8_share_of_peak": 0.5, "step_e64_share_of_peak": 0.45, "decoding_vs_peer": 1.0}


class Report:
    def __init__(self, path: Path, settings: list[str]) -> None:
        self.path, self.settings = path, settings
        self.finished = False
        self.stages: dict[str, Record] = {}
        self.cases: dict[str, dict[str, Record]] = {}  # by case, and then by contender
        path.parent.mkdir(parents=True, exist_ok=True)

    def errors(self) -> dict[str, str]:
        records = self.stages | {f"{case} {name}": r for case, name, r in self._records()}
        return {name: record["error"] for name, record in records.items() if "error" in record}

    def ratios(self) -> dict[str, float]:
        """A peer's time is that of its faster form, eager or compiled."""
        ratios = {}
        for case, contenders in self.cases.items():
            seconds = {name: r["seconds"] for name, r in contenders.items() if "seconds" in r}
            dense = seconds.pop("dense", None)
            own = [name for name in seconds if name.startswith("ours")]
            for name in own:
                label = case + name.removeprefix("ours")
                if dense:
                    ratios[f"{label}_over_dense"] = seconds[name] / dense
                if others := [value for peer, value in seconds.items() if peer not in own]:
                    ratios[f"{label}_vs_peer"] = min(others) / seconds[name]
                if grouped := [value for peer, value in seconds.items() if "grouped_mm" in peer]:
                    ratios[f"{label}_vs_grouped_mm"] = min(grouped) / seconds[name]
        return ratios

    def goals(self) -> dict[str, Record]:
        found = self.ratios()
        for case, contenders in self.cases.items():
            found[f"{case}_share_of_peak"] = contenders.get("ours", {}).get("share_of_peak")
        return {name: {"goal": goal, "measured": found.get(name)} for name, goal in GOALS.items()}

    def write(self) -> None:
        timed = [(case, r) for case, _, r in self._records() if r.get("flops_per_second")]
        device = next((record["device"] for _, record in timed), None)
        peak = peak_flops(device) if device else None
        products = [record["flops_per_second"] for case, record in timed if case == "product"]
        product = max(products, default=None)
        for _, record in timed:
            record["share_of_peak"] = peak and record["flops_per_second"] / peak
            record["share_of_product"] = product and record["flops_per_second"] / product
        content = {
            "finished": self.finished,
            "failed": list(self.errors()),
            "settings": self.settings,
            "device": device,
            "peak_flops_per_second": peak,
            "product_flops_per_second": product,
            "ratios": self.ratios(),
            "goals": self.goals(),
            "cases": self.cases,
            "stages": self.stages,
        }
        draft = self.path.with_name(f"{self.path.name}.partial")
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(self.path)

    def table(self) -> Iterator[str]:
        for case, name, record in self._records():
            if "seconds" in record:
                time = f"{1000 * record['seconds']:9.2f} ms"
                flops, of_peak = record["flops_per_second"], record.get("share_of_peak")
                rate = f"{flops / 1e12:8.1f} TFLOP/s" if flops else ""
                share = f"{of_peak:7.1%} of peak" if of_peak else ""
                yield f"{case:<14}{name:<24}{time}{rate}{share}"
        for name, value in self.ratios().items():
            yield f"{name:<38}{value:9.2f}"
        yield "Goals on one H100:"
        for name, record in self.goals().items():
            measured = f"{record['measured']:.3f}" if record["measured"] else "unknown"
            yield f"{name:<38}{measured:>9}, for at least {record['goal']:.2f}"

    def _records(self) -> Iterator[tuple[str, str, Record]]:
        for case, contenders in self.cases.items():
            for name, record in contenders.items():
                yield case, name, record
