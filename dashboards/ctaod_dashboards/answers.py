"""What a study recommends, in words. Every report opens or ends with this."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ctaod_dashboards.choice import Budget, best_within
from ctaod_dashboards.records import Records, Summary, direct_counterparts, stream_names, trials_by_id
from ctaod_dashboards.split_tables import Row, Split, estimate_text, label_of
from ctaod_dashboards.stream_tables import gain_text
from ctaod_dashboards.tables import literal, percent
from ctaod_dashboards.tradeoff import Setting, Trial, setting_label

SYNTHETIC_NOTE = "The data is synthetic: these scores say nothing about real images."
_SELECTION_NOTES = {
    "held-out": "Settings and checkpoints were chosen on held-out source images, never on a target.",
    "validation": "Settings were chosen on validation streams that share no image with the reported.",
    "other-corruptions": "Settings were chosen on reported images, but under other corruptions.",
    "oracle": "Settings were chosen on reported data (oracle selection), so expect less on new data.",
    "fixed": "",
}


class Answer(NamedTuple):
    subject: str  # the split that it is for, if any
    setting: str
    facts: dict[str, str]
    verdict: str
    remarks: list[str]
    trials: list[Trial]
    baseline: list[Trial]  # what it is compared with; empty if it is the baseline

    @property
    def command(self) -> str:
        return str(self.trials[0]["command"])

    def markdown(self) -> str:
        facts = "; ".join(f"{name}: {value}" for name, value in self.facts.items())
        opening = f"{literal(self.subject)}: " * bool(self.subject) + f"**{literal(self.setting)}**"
        said = "\n".join(map(literal, filter(None, [f"{facts}.", self.verdict, *self.remarks])))
        return f"{opening}\n{said}\n\n    {' '.join(self.command.splitlines())}"


def answers_of(summary: Summary, budget: Budget, records: Records) -> list[Answer]:
    if summary["kind"] == "splits":
        return [each for split in summary.get("splits", ()) for each in _for_split(split, summary, budget)]
    # A study that had nothing to choose between still has a best setting.
    is_open = (
        budget.words()
        or "recommended" not in summary
        or (not summary["recommended"] and summary["selection"] == "fixed")
    )
    choice = best_within(summary, budget, records) if is_open else summary["recommended"]
    return [_for_streams(choice, summary)] if choice else []


def state_of(summary: Summary, answers: list[Answer], budget: Budget) -> str:
    """Why there is no answer, or why it may change. Empty if it stands."""
    if "error" in summary:
        return f"The study stopped: {summary['error']}"
    counts = Counter(trial["status"] for trial in summary["trials"])
    if not counts["finished"]:
        return "No trial has finished yet." if summary["running"] else "No trial finished: see why below."
    if summary["running"]:
        return f"The study is still running, or was stopped: {counts['finished']} trial(s) have finished."
    if answers:
        return ""
    if budget.words():
        return f"No setting has {budget.words()}."
    return "Nothing can be recommended: the candidates, or the one that was chosen, failed or were pruned."


def _for_streams(choice: Mapping[str, Any], summary: Summary) -> Answer:
    trials, gain = trials_by_id(summary, choice["trials"]), choice["gain"]
    setting = Setting(trials[0]["params"]["method"], choice["varied"], trials)
    thresholds = {name: trials[0]["params"][name] for name in ("tau1", "tau2") if name in trials[0]["params"]}
    facts = {
        "mAP": percent(choice["mAP"]),
        **({"Gain over Direct-Test": gain_text(gain)} if gain else {}),
        "FPS": f"{choice['fps']:.1f}",
        "Updates": f"{choice['update_share']:.0%} of batches",
        "Peak memory": f"{setting.mean('peak_memory_mb'):,.0f} MB",
    }
    remarks = [choice["reason"], _SELECTION_NOTES[choice.get("selection", summary["selection"])]]
    if trials[0]["params"]["stream"] in stream_names(summary, "validation"):
        remarks.append("Its figures are from the validation streams: it has not run on the reported ones.")
    if (
        len({trial["command"] for trial in trials if trial["params"]["seed"] == trials[0]["params"]["seed"]})
        > 1
    ):
        remarks.append(f"The command is that of the stream {trials[0]['params']['stream']}.")
    verdict = ""
    if gain:
        effect = "helps" if gain["low"] > 0 else "harms" if gain["high"] < 0 else "does not clearly help"
        verdict = f"Adaptation {effect} here." + " Direct-Test is better." * (effect == "harms")
        remarks.append("The gain is in points of mAP, with its 95% paired bootstrap interval.")
    baseline = [] if setting.method == "direct" else direct_counterparts(summary, trials)
    label = setting_label(setting.method, thresholds | choice["varied"])
    return Answer("", label, facts, verdict, list(filter(None, remarks)), trials, baseline)


def _for_split(split: Split, summary: Summary, budget: Budget) -> Iterator[Answer]:
    judge = "mAP" if summary["selection"] == "oracle" else "held_out_mAP"
    options = [{"name": row["name"], **each} for row in split["rows"] for each in (row, *row["candidates"])]
    if allowed := [each for each in options if budget.allows(each["scores"]["fps"]["mean"])]:
        row = max(allowed, key=lambda each: each["scores"][judge]["mean"])
        scores, difference = row["scores"], row["differences"].get("mAP")
        facts = {
            "mAP": estimate_text(scores["mAP"]),
            **(
                {f"Gain over {split['baseline']}": estimate_text(difference, signed=True)}
                if difference
                else {}
            ),
            **({"Miss rate": estimate_text(scores["miss_rate"])} if "miss_rate" in scores else {}),
            "FPS": f"{scores['fps']['mean']:.1f}",
            "Peak memory": f"{scores['peak_memory_mb']['mean']:,.0f} MB",
        }
        remarks = [_SELECTION_NOTES[summary["selection"]]]
        remarks += ["± is a 95% interval over the seeds."] * (scores["mAP"]["margin"] is not None)
        if row.get("gain"):
            remarks.append(
                f"By a paired bootstrap of the images, the gain is {gain_text(row['gain'])} points."
            )
        trials, baseline = (
            trials_by_id(summary, own)
            for own in (row["trials"], split["rows"][0]["trials"] if difference else [])
        )
        yield Answer(split["name"], label_of(row), facts, _verdict(row, split), remarks, trials, baseline)


def _verdict(row: Row, split: Split) -> str:
    if not (difference := row["differences"].get("mAP")):
        return ""
    against = f"Against {split['baseline']}: {estimate_text(difference, signed=True)} points"
    if difference["margin"] is None:
        return f"{against}, which one seed cannot tell from chance."
    if abs(difference["mean"]) <= difference["margin"]:
        return f"{against}: no clear help."
    return f"{against}: it {'helps' if difference['mean'] > 0 else 'harms'} on the targets."
