# From the checkout: conda env create -f environment.yml && conda activate propagate
name: propagate
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - affine>=2.4
  - cftime>=1.6.4
  - charset-normalizer>=3.3
  - click>=8.2
  - cloudpickle>=3.0
  - dask-core>=2025.1
  - fsspec>=2025.3
  - libgdal-grib  # conda-forge keeps these drivers out of rasterio's own GDAL
  - libgdal-hdf4
  - libgdal-hdf5
  - libgdal-jp2openjpeg
  - llvmlite>=0.45
  - locket>=1.0
  - numpy>=2.0
  - pyproj>=3.6.1
  - python-dateutil>=2.9
  - python-isal>=1.7
  - rasterio>=1.4.3
  - requests>=2.32
  - tifffile>=2024.8.30
  - urllib3>=2.0
  - xarray>=2025.6.1
  # The extras: cloud, cluster, lidar, netcdf, parquet, plot, vector, zarr and gpu.
  - aiobotocore>=2.18
  - s3fs>=2025.3
  - distributed>=2025.1
  - laspy>=2.5.4
  - lazrs-python>=0.6
  - h5netcdf>=1.6
  - h5py>=3.12
  - netcdf4>=1.7.2
  - pyarrow>=16
  - matplotlib-base>=3.9
  - pyogrio>=0.10
  - shapely>=2.0.4
  - zarr>=3.1
  - cupy>=14.0  # leave this line out on macOS, which has no CUDA
  - pip
  - pip:
      - .
