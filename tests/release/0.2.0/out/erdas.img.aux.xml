<PAMDataset>
  <Metadata>
    <MDI key="AREA_OR_POINT">Area</MDI>
    <MDI key="long_name">two-way transmittance</MDI>
    <MDI key="propagate_recipe">{"format": 2, "propagate": "0.2.0", "model": "transmittance", "revision": 1, "options": {"air_mass": "secant", "passes": 2, "quantity": "transmittance"}, "operands": {"kappa": {"path": "../in/kappa.tif", "keys": [], "identity": {"files": "982:crc32:04873dff", "encoding": "e65f4398", "labels": "b4e9ae58", "grid": {"height": 12, "width": 16, "transform": [10.0, 0.0, 500000.0, 0.0, -10.0, 5000000.0], "crs": "PROJCS[\"WGS 84 / UTM zone 33N\",GEOGCS[\"WGS 84\",DATUM[\"WGS_1984\",SPHEROID[\"WGS 84\",6378137,298.257223563,AUTHORITY[\"EPSG\",\"7030\"]],AUTHORITY[\"EPSG\",\"6326\"]],PRIMEM[\"Greenwich\",0,AUTHORITY[\"EPSG\",\"8901\"]],UNIT[\"degree\",0.0174532925199433,AUTHORITY[\"EPSG\",\"9122\"]],AUTHORITY[\"EPSG\",\"4326\"]],PROJECTION[\"Transverse_Mercator\"],PARAMETER[\"latitude_of_origin\",0],PARAMETER[\"central_meridian\",15],PARAMETER[\"scale_factor\",0.9996],PARAMETER[\"false_easting\",500000],PARAMETER[\"false_northing\",0],UNIT[\"metre\",1,AUTHORITY[\"EPSG\",\"9001\"]],AXIS[\"Easting\",EAST],AXIS[\"Northing\",NORTH],AUTHORITY[\"EPSG\",\"32633\"]]", "gcps": [], "rpcs": null, "point": false}}, "units": "dB/m"}, "path": {"path": "../in/height.tif", "keys": [], "identity": {"files": "796:crc32:399471df", "encoding": "521321f4", "labels": "b4e9ae58", "grid": {"height": 12, "width": 16, "transform": [10.0, 0.0, 500000.0, 0.0, -10.0, 5000000.0], "crs": "PROJCS[\"WGS 84 / UTM zone 33N\",GEOGCS[\"WGS 84\",DATUM[\"WGS_1984\",SPHEROID[\"WGS 84\",6378137,298.257223563,AUTHORITY[\"EPSG\",\"7030\"]],AUTHORITY[\"EPSG\",\"6326\"]],PRIMEM[\"Greenwich\",0,AUTHORITY[\"EPSG\",\"8901\"]],UNIT[\"degree\",0.0174532925199433,AUTHORITY[\"EPSG\",\"9122\"]],AUTHORITY[\"EPSG\",\"4326\"]],PROJECTION[\"Transverse_Mercator\"],PARAMETER[\"latitude_of_origin\",0],PARAMETER[\"central_meridian\",15],PARAMETER[\"scale_factor\",0.9996],PARAMETER[\"false_easting\",500000],PARAMETER[\"false_northing\",0],UNIT[\"metre\",1,AUTHORITY[\"EPSG\",\"9001\"]],AXIS[\"Easting\",EAST],AXIS[\"Northing\",NORTH],AUTHORITY[\"EPSG\",\"32633\"]]", "gcps": [], "rpcs": null, "point": false}}, "units": "m"}, "angle": {"value": "35.0 deg"}}, "units": "1", "meaning": {"quantity": "transmittance", "passes": 2, "is_slant": true}, "output": {"format": "HFA", "dtype": "float32", "range": null, "co": {}}, "backend": "cpu", "key_count": 55}</MDI>
    <MDI key="propagate_verification">{"status": "passed", "mode": "sample", "checked": 80, "inconclusive": 0, "failed": 0, "max_rel_error": 7.460862297575407e-07, "detail": ""}</MDI>
  </Metadata>
  <PAMRasterBand band="1">
    <Description>Layer_1</Description>
    <UnitType>1</UnitType>
    <ColorInterp>Gray</ColorInterp>
    <Metadata>
      <MDI key="LAYER_TYPE">athematic</MDI>
    </Metadata>
  </PAMRasterBand>
</PAMDataset>
