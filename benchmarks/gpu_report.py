"""The JSON file and the table of gpu_check.py."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gshard_moe.hardware.chips import peak_flops

Record = dict[str, Any]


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
            own = [name for name in seconds if name.startswith("ours")]
            for name in own:
                label = case + name.removeprefix("ours")
                if others := [value for peer, value in seconds.items() if peer not in own]:
                    ratios[f"{label}_vs_peer"] = min(others) / seconds[name]
                if grouped := [value for peer, value in seconds.items() if "grouped_mm" in peer]:
                    ratios[f"{label}_vs_grouped_mm"] = min(grouped) / seconds[name]
        return ratios

    def write(self) -> None:
        timed = [(case, record) for case, _, record in self._records() if "seconds" in record]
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
                rate = f"{record['flops_per_second'] / 1e12:8.1f} TFLOP/s"
                share = f"{record['share_of_peak']:7.1%} of peak" if record["share_of_peak"] else ""
                yield f"{case:<12}{name:<22}{time}{rate}{share}"
        for name, value in self.ratios().items():
            yield f"{name:<34}{value:9.2f}"

    def _records(self) -> Iterator[tuple[str, str, Record]]:
        for case, contenders in self.cases.items():
            for name, record in contenders.items():
                yield case, name, record
