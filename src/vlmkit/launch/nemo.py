"""NeMo-Run, set up to leave nothing in the home folder. Importing this takes seconds, so others do it late."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.base.process import changed

try:
    with changed(os.environ, {"NEMORUN_HOME": tempfile.gettempdir()}):
        import nemo_run as run
    from nemo_run.core.execution.slurm import SlurmJobDetails
    from nemo_run.run.torchx_backend.schedulers import local, slurm
    from torchx.specs import AppState
except ImportError as error:
    raise InputError(f"this launch needs NeMo-Run, which does not import ({error}); see `vlmkit doctor`") from None

__all__ = ["AppState", "OneLog", "experiment", "run"]


@dataclass(kw_only=True)
class OneLog(SlurmJobDetails):
    """The batch script and its ranks write one file, through all requeues."""

    log: str = ""

    @property
    def stdout(self) -> Path:
        return Path(self.log)

    srun_stdout = stdout


def experiment(title: str, folder: Path) -> Any:
    """All its files go in `folder`, also the lists of jobs whose place NeMo-Run fixes when it is imported."""
    local.LOCAL_JOB_DIRS, slurm.SLURM_JOB_DIRS = str(folder / ".local_jobs.json"), str(folder / ".slurm_jobs")
    options = {"enable_goodbye_message": False, "skip_status_at_exit": True, "serialize_metadata_for_scripts": False}
    return run.Experiment(title, base_dir=str(folder), **options)
