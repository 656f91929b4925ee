<PAMDataset>
  <Metadata>
    <MDI key="AREA_OR_POINT">Area</MDI>
    <MDI key="long_name">two-way transmittance</MDI>
    <MDI key="propagate_recipe">{"format": 1, "propagate": "0.1.0", "model": "transmittance", "options": {"passes": 2, "quantity": "transmittance"}, "operands": {"kappa": {"path": "../in/kappa.tif", "keys": [], "decoding": "e65f4398", "fingerprint": "982:crc32:2446a8ba"}, "path": {"path": "../in/height.tif", "keys": [], "decoding": "521321f4", "fingerprint": "796:crc32:694ac13f"}, "angle": {"value": "35.0 deg"}}, "output": {"format": "HFA", "dtype": "float32", "range": null, "co": {}}, "backend": "cpu"}</MDI>
    <MDI key="propagate_verification">{"status": "passed", "mode": "sample", "checked": 32, "inconclusive": 0, "failed": 0, "max_rel_error": 7.460862297575407e-07, "detail": ""}</MDI>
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
