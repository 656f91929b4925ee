"""Work out a band's encoding from what its file says and what the user says."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from propagate.errors import PropagateError
from propagate.raster.array import Array, DType
from propagate.raster.codes import Range, codes_outside, codes_within, nodata_codes
from propagate.raster.encoding import Encoding
from propagate.sources.spec import FileSpec
from propagate.sources.tag_values import doubtful_scales, tag_numbers

PACKING_ATTRIBUTES = (
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "nodata",
    "valid_range",
    "valid_min",
    "valid_max",
    "_Unsigned",
)


class ScaleError(PropagateError):
    """A file's scale cannot be used, and `scale=` would replace it."""


@dataclass(frozen=True)
class BandMetadata:
    """What the data says of one band."""

    dtype: DType
    """As stored, before `_Unsigned`."""
    tags: Mapping[str, Any] = field(default_factory=dict)
    scale: float = 1.0
    offset: float = 0.0
    nodata: float | None = None
    cf: bool = False
    """Whether the tags are CF attributes, whose scale applies to floats too."""

    @property
    def code_dtype(self) -> DType:
        """The type that the stored bits are to be read as."""
        unsigned = str(self.tags.get("_Unsigned", "")).lower()
        if self.dtype.kind == "b":
            return np.dtype("u1")
        if self.dtype.kind not in "iu" or unsigned not in ("true", "false"):
            return self.dtype
        kind = "u" if unsigned == "true" else "i"
        return np.dtype(f"{self.dtype.byteorder}{kind}{self.dtype.itemsize}")


@dataclass(frozen=True)
class Decoding:
    """An encoding, with where each part came from and what looks wrong."""

    encoding: Encoding
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def require_real(dtype: DType | str, name: str) -> None:
    if "complex" in str(dtype):
        raise PropagateError(
            f"{name} holds complex values ({dtype}). Convert it to power or amplitude first."
        )
    if np.dtype(dtype).kind not in "biuf":
        raise PropagateError(f"{name} holds {dtype} values, which are not numbers.")


def decoding(
    declared: BandMetadata, spec: FileSpec, name: str, sample: Callable[[], Array] | None = None
) -> Decoding:
    """`sample` reads a few codes, to settle a range that may be stored or physical."""
    reader = _TagReader(declared, name)
    file_scale, file_offset, source = reader.packing(spec)
    scale = file_scale if spec.scale is None else spec.scale
    offset = file_offset if spec.offset is None else spec.offset
    if not (math.isfinite(scale) and math.isfinite(offset) and scale):
        raise ScaleError(
            f"{name} declares scale {scale} and offset {offset}. "
            "Replace them with scale= and offset=."
        )
    for part, value, neutral, given in (
        ("scale", scale, 1, spec.scale),
        ("offset", offset, 0, spec.offset),
    ):
        if value != neutral or given is not None:
            reader.notes.append(f"{part} {value:.9g} ({source if given is None else 'given'})")
    if abs(scale) >= 100 and spec.scale is None:
        reader.warnings.append(
            f"{name} has a scale of {scale:g}, which was applied as a factor. Some products, "
            f"such as MODIS, store a divisor there: if so, add scale={1 / scale:g}."
        )

    dtype = declared.code_dtype
    masked = [] if None in spec.nodata else reader.nodata()
    for span in filter(None, spec.nodata):
        masked += reader.mask(span, "given")
    valid, source = spec.valid, "given"
    if valid is None:
        valid, source = reader.valid_range(file_scale, file_offset, masked, sample)
    if valid is not None:
        masked += codes_outside(valid, dtype)
        reader.notes.append(f"valid {show_range(valid)} ({source})")
    recode = tuple(reader.recoded(code, value) for code, value in spec.recode)
    if spec.clip is not None:
        reader.notes.append(f"clipped to {show_range(spec.clip)}")
    encoding = Encoding(scale, offset, tuple(dict.fromkeys(masked)), spec.clip, recode)
    return Decoding(encoding, tuple(reader.notes), tuple(reader.warnings))


def show_range(span: Range) -> str:
    ends = [str(end) if isinstance(end, int) else f"{end:.9g}" for end in span]
    return ends[0] if ends[0] == ends[1] else ":".join(ends)


class _TagReader:
    """Reads one band's tags, and keeps notes of what it used."""

    def __init__(self, declared: BandMetadata, name: str) -> None:
        self.declared, self.name, self.dtype = declared, name, declared.code_dtype
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def numbers(self, tag: str, count: int | None, fix: str) -> list[float]:
        if self.declared.tags.get(tag) is None:
            return []
        value = self.declared.tags[tag]
        found = tag_numbers(value)
        if found is None or count not in (None, len(found)):
            raise (ScaleError if tag == "scale_factor" else PropagateError)(
                f"{self.name} has the tag {tag}={value!r}, which cannot be read. "
                f"Replace it with {fix}."
            )
        return found

    def codes(self, tag: str, count: int | None, fix: str) -> list[float]:
        """Numbers that stand for codes, and so follow `_Unsigned` as the codes do."""
        found = self.numbers(tag, count, fix)
        if self.dtype.kind == self.declared.dtype.kind or self.declared.dtype.kind == "b":
            return found
        return [self.with_stated_sign(number) for number in found]

    def with_stated_sign(self, number: float) -> float:
        stored = self.declared.dtype
        if stored.kind not in "iu" or codes_within((number, number), stored) is None:
            return number
        return int(np.array(int(number), stored).view(self.dtype))

    def packing(self, spec: FileSpec) -> tuple[float, float, str]:
        declared = self.declared
        if (declared.scale, declared.offset) != (1, 0):
            return declared.scale, declared.offset, "the band's own"
        if self.dtype.kind == "f" and not declared.cf:
            if tag_numbers(declared.tags.get("scale_factor", 1)) != [1] and spec.scale is None:
                self.notes.append("tag scale_factor not applied to floats")
            return 1.0, 0.0, ""

        def tagged(tag: str, key: str, given: float | None, neutral: float) -> float:
            try:
                return float((self.numbers(tag, 1, f"{key}=") or [neutral])[0])
            except PropagateError:
                if given is None:
                    raise
                return neutral

        scale = tagged("scale_factor", "scale", spec.scale, 1)
        if scale == 1 and spec.scale is None and self.dtype.kind != "f":
            self.refuse_other_scales()
        return scale, tagged("add_offset", "offset", spec.offset, 0), "tag"

    def refuse_other_scales(self) -> None:
        for tag, number in doubtful_scales(self.declared.tags).items():
            raise ScaleError(
                f"{self.name} holds integers and has the tag {tag}={number:g}, which is not a "
                f"standard scale and may be a factor or a divisor. Add scale={number:g} to "
                f"multiply, scale={1 / number:g} to divide, or scale=1 for the stored values "
                "(on an array, set attrs['scale_factor'] and remove that tag)."
            )

    def mask(self, span: Range, source: str) -> list[Range]:
        codes = nodata_codes(span, self.dtype)
        matches_nothing = codes is None and not (math.isnan(span[0]) and self.dtype.kind == "f")
        remark = f", which no {self.dtype.name} matches" if matches_nothing else ""
        self.notes.append(f"nodata {show_range(span)} ({source}{remark})")
        return [] if codes is None else [codes]

    def nodata(self) -> list[Range]:
        found: dict[str, tuple[float, str]] = {}
        if self.declared.nodata is not None:
            code = self.with_stated_sign(self.declared.nodata)
            found[show_range((code, code))] = code, "the band's own"
        tags = ["_FillValue", "missing_value"]
        if self.declared.cf:
            tags.append("nodata")
        for tag in tags:
            for code in self.codes(tag, None, "nodata=none,nodata=CODE"):
                found.setdefault(show_range((code, code)), (code, f"tag {tag}"))
        return [span for code, source in found.values() for span in self.mask((code, code), source)]

    def valid_range(
        self, scale: float, offset: float, masked: list[Range], sample: Callable[[], Array] | None
    ) -> tuple[Range | None, str]:
        tags = [t for t in ("valid_range", "valid_min", "valid_max") if t in self.declared.tags]
        if not tags:
            return None, ""
        low, high = self.codes("valid_range", 2, "valid=LO:HI") or (
            *(self.codes("valid_min", 1, "valid=LO:HI") or [-math.inf]),
            *(self.codes("valid_max", 1, "valid=LO:HI") or [math.inf]),
        )
        if not low <= high:
            raise PropagateError(
                f"{self.name} declares the empty valid range {low}:{high}. "
                "Replace it with valid=LO:HI."
            )
        source = f"tag {tags[0]}"
        if (scale, offset) == (1, 0) or self.dtype.kind == "f" or not scale:
            return (low, high), source
        first, last = sorted(((low - offset) / scale, (high - offset) / scale))
        physical = first - 0.01, last + 0.01  # a limit in float32 is not quite on its code
        if self.is_physical((low, high), physical, masked, sample):
            return physical, f"{source} {show_range((low, high))}, in physical units"
        return (low, high), source

    def is_physical(
        self, span: Range, physical: Range, masked: list[Range], sample: Callable[[], Array] | None
    ) -> bool:
        """CF wants a packed variable's range in codes, but many files give it in physical units."""
        limits = np.iinfo(self.dtype)

        def fits(ends: Range) -> bool:
            return all(limits.min - 1 <= x <= limits.max + 1 for x in ends if math.isfinite(x))

        ends = [end for end in span if math.isfinite(end)]
        if any(end % 1 for end in ends):
            return True
        if fits(span) != fits(physical):
            if not fits(span):
                return True
        elif any(isinstance(end, float) for end in ends):
            return True
        if sample is None:
            return False
        codes = np.ravel(sample()).view(self.dtype)
        for low, high in masked:
            codes = codes[(codes < low) | (codes > high)]

        def keeps_a_pixel(ends: Range) -> bool:
            return bool(((codes >= ends[0]) & (codes <= ends[1])).any())

        return keeps_a_pixel(physical) and not keeps_a_pixel(span)

    def recoded(self, code: float, value: float) -> tuple[float, float]:
        exact = codes_within((code, code), self.dtype)
        if exact is None and not (math.isnan(code) and self.dtype.kind == "f"):
            raise PropagateError(f"{self.name}: recode: {self.dtype.name} has no code {code}.")
        self.notes.append(f"code {show_range((code, code))} is {value:g}")
        return (code if exact is None else exact[0]), value
