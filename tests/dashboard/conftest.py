import re
import subprocess
import sys
from contextlib import contextmanager
from threading import Thread

import nibabel as nib
import numpy as np
import pytest

from dcelib import Analysis
from dcelib.phantoms.scan import tumour_phantom

SERVER_STOP_TIMEOUT_S = 120


@pytest.fixture(scope="session")
def phantom():
    return tumour_phantom()


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory, phantom):
    """The phantom as files that state no acquisition values, a two-label mask and a saved result."""
    directory = tmp_path_factory.mktemp("DOE_JANE")
    labels = phantom.tumour.astype(np.uint8)
    labels[:, :, 4:] *= 2
    images = {"scan": phantom.signal, "mask": phantom.tumour.astype(np.uint8), "labels": labels}
    for name, values in images.items():
        nib.save(nib.Nifti1Image(values, phantom.affine), directory / f"{name}.nii.gz")
    Analysis(series="demo:phantom", compartments=2, model="patlak").save(directory / "earlier", report=False)
    return directory


@contextmanager
def run_server(*arguments):
    """Run `python *arguments` until the block ends, and yield the first URL that it prints."""
    command = [sys.executable, *map(str, arguments)]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        url = next(match[0] for line in server.stdout if (match := re.search(r"http://\S+", line)))
        # A full pipe would block the server; pytest shows the output if a test fails.
        Thread(target=lambda: sys.stderr.writelines(server.stdout), daemon=True).start()
        yield url
    finally:
        server.terminate()
        server.wait(timeout=SERVER_STOP_TIMEOUT_S)


@pytest.fixture(scope="session")
def start_server():
    return run_server


@pytest.fixture(scope="package")
def server_url(data_directory):
    arguments = ["dashboard", data_directory, "--no-browser", "--port", 0]
    with run_server("-c", "from dcelib.cli import main; main()", *arguments) as url:
        yield url
