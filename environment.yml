# From this directory: conda env create -f environment.yml
name: dcelib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  # conda-forge lacks some of the libraries and trails their lower bounds in pyproject.toml, so pip installs them.
  - pip:
      - .
