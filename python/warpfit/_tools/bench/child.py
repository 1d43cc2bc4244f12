"""Is the process in which one stack is timed."""

import importlib
import json
import os
import sys
from typing import Any

from warpfit._core.errors import with_type
from warpfit._tools.bench.case import UNSLOTH_SETTINGS, Case


def main(job: dict[str, Any]) -> None:
    """Writes a line of JSON for each stage, and last the figures or the failure."""
    os.environ.update(WARPFIT_CACHE=job["cache"], TRANSFORMERS_VERBOSITY="error")
    os.environ.setdefault("WARPFIT_LOG", "warning")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with open(job["channel"], "w", encoding="ascii") as channel:

        def report(**event: Any) -> None:
            print(json.dumps(event), file=channel, flush=True)

        try:
            if job["stack"].startswith("unsloth"):  # It must come before Transformers.
                os.environ.update(UNSLOTH_SETTINGS)
                importlib.import_module("unsloth")
            if job["stack"] == "warpfit":
                importlib.import_module("warpfit.auto")
            from warpfit._tools.bench.measuring import measure

            case = Case(**job["case"])
            report(
                figures=measure(
                    case, job["stack"], job["attention"], lambda text: report(stage=text)
                )
            )
        except Exception as error:
            report(failure=with_type(error))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
