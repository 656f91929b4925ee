"""Work out a band's encoding from what its file says and what the user says."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from propagate.errors import PropagateError
from propagate.raster.array import Array, DType
from propagate.raster.codes import Range, codes_outside, codes_within, nodata_codes
from propagate.raster.encoding import Encoding
from propagate.sources.band_metadata import BandMetadata, ScaleError
from propagate.sources.conventions import with_conventions
from propagate.sources.spec import FileSpec
from propagate.sources.tag_values import doubtful_scales, tag_numbers
from propagate.sources.unused_tags import unused_tag_warnings

OTHER_NODATA = (
    *("nodatavals", "nodata_value", "no_data", "no_data_value", "NoDataValue", "NODATA_value"),
    *("fill_value", "FillValue", "_fillvalue", "MissingValue", "data_ignore_value"),
)
"""What other libraries call it, on an array or in a store."""
PACKING_ATTRIBUTES = (
    *OTHER_NODATA,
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
    if spec.bits is not None:
        return _of_bits(declared, spec, name)
    declared = with_conventions(declared, spec)
    sample = None if sample is None else cache(sample)
    reader = _TagReader(declared, name)
    file_scale, file_offset, source = reader.packing(spec)
    scale = file_scale if spec.scale is None else spec.scale
    offset = file_offset if spec.offset is None else spec.offset
    if declared.offset_is_in_codes and offset and spec.offset is None and spec.scale is not None:
        offset = 0 if scale == 1 else offset / file_scale * scale  # scale=1 asks for the codes
        if offset:
            reader.warnings.append(
                f"{name} has an offset of its own, which was applied with your scale as "
                f"offset={offset:.9g}. Leave the scale out, or give both."
            )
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

    if spec.scale is None and sample is not None:
        reader.warnings += _warn_if_floats_are_codes(declared, name, sample)

    if declared.code_shift:
        offset += declared.code_shift * scale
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
    keep = _kept(spec, dtype, name)
    reader.notes += _notes_on_keep(spec)
    encoding = Encoding(scale, offset, tuple(dict.fromkeys(masked)), spec.clip, recode, keep=keep)
    doubts = [*declared.warnings, *unused_tag_warnings(declared, encoding, spec)]
    warnings = (*reader.warnings, *(f"{name} {text}" for text in doubts))
    return Decoding(encoding, (*reader.notes, *declared.notes), warnings)


def _of_bits(declared: BandMetadata, spec: FileSpec, name: str) -> Decoding:
    assert spec.bits is not None
    (first, last), dtype = spec.bits, declared.code_dtype
    if dtype.kind not in "iu" or last >= 8 * dtype.itemsize:
        cause = f"has no bit {last}" if dtype.kind in "iu" else "has no bits to take"
        raise PropagateError(
            f"{name} holds {dtype.name}, which {cause}. Give bits= to a file of flags."
        )
    codes = decoding(declared, replace(spec, bits=None, keep=(), scale=1.0, offset=0.0), name)
    largest = 2 ** (last + 1 - first) - 1
    if beyond := [span for span in spec.keep if span[0] > largest]:
        raise PropagateError(
            f"{name}: bits {show_range(spec.bits)} give 0 to {largest}, and never the "
            f"{show_range(beyond[0])} of keep=. They are shifted down before they are compared."
        )
    keep = _kept(
        replace(spec, keep=tuple((a, min(b, largest)) for a, b in spec.keep)), np.dtype("u8"), name
    )
    notes = [note for note in codes.notes if not note.startswith(("scale", "offset"))]
    notes += [f"bits {show_range(spec.bits)}", *_notes_on_keep(spec)]
    encoding = replace(codes.encoding, offset=0.0, bits=spec.bits, keep=keep)
    return Decoding(encoding, tuple(notes), codes.warnings)


def _kept(spec: FileSpec, dtype: DType, name: str) -> tuple[Range, ...] | None:
    ranges = [codes_within(span, dtype) for span in spec.keep]
    if None in ranges:
        lacking = show_range(spec.keep[ranges.index(None)])
        raise PropagateError(f"{name}: keep: {dtype.name} has no code {lacking}.")
    return tuple(filter(None, ranges)) or None


def _notes_on_keep(spec: FileSpec) -> list[str]:
    return [f"only {' and '.join(map(show_range, spec.keep))} kept"] if spec.keep else []


def show_range(span: Range) -> str:
    ends = [str(end) if isinstance(end, int) else f"{end:.9g}" for end in span]
    return ends[0] if ends[0] == ends[1] else ":".join(ends)


def _unmasked(codes: Array, masked: list[Range]) -> Array:
    for low, high in masked:
        codes = codes[(codes < low) | (codes > high)]
    return codes


def _keeps_a_pixel(span: Range, codes: Array) -> bool:
    return bool(((codes >= span[0]) & (codes <= span[1])).any())


def _warn_if_floats_are_codes(
    declared: BandMetadata, name: str, sample: Callable[[], Array]
) -> list[str]:
    """Changing a packed file's type alone leaves codes in floats, and their scale holds."""
    scale = declared.number("scale_factor") or 1
    if scale == 1 or declared.cf or declared.dtype.kind != "f" or declared.scale != 1:
        return []
    values = np.ravel(sample())
    values = values[np.isfinite(values) & (values != declared.nodata) & (values != 0)]
    if not values.size or (values % 1).any():
        return []
    return [
        f"{name} holds whole floats, and its tag scale_factor={scale:g} was not applied. "
        f"If they are still packed, add scale={scale:g}; if not, scale=1."
    ]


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
            return declared.scale, declared.offset, declared.packing_source
        if self.dtype.kind == "f" and not declared.cf:
            for tag, neutral, given in (
                ("scale_factor", 1, spec.scale),
                ("add_offset", 0, spec.offset),
            ):
                if tag_numbers(declared.tags.get(tag, neutral)) != [neutral] and given is None:
                    self.notes.append(f"tag {tag} not applied to floats")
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
        others = [
            (self.declared.number(tag), f"tag {tag}") for tag in OTHER_NODATA if self.declared.cf
        ]
        if (
            self.declared.cf
            and len(per_band := set(tag_numbers(self.declared.tags.get("nodatavals", "")) or ()))
            == 1
        ):
            others.append((per_band.pop(), "tag nodatavals"))
        for other, source in (*others, *self.declared.more_nodata):
            if other is not None:
                code = self.with_stated_sign(other)
                found.setdefault(show_range((code, code)), (code, source))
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
        if self.dtype.kind == "f" and (scale, offset) == (1, 0) and sample is not None:
            return self.range_of_floats((low, high), source, masked, sample)
        if (scale, offset) == (1, 0) or self.dtype.kind == "f" or not scale:
            return (low, high), source
        first, last = sorted(((low - offset) / scale, (high - offset) / scale))
        physical = first - 0.01, last + 0.01  # a limit in float32 is not quite on its code
        if self.is_physical((low, high), physical, masked, sample):
            return physical, f"{source} {show_range((low, high))}, in physical units"
        return (low, high), source

    def range_of_floats(
        self, span: Range, source: str, masked: list[Range], sample: Callable[[], Array]
    ) -> tuple[Range | None, str]:
        """Unpacking a file leaves its old scale and its range of codes among the tags."""
        scale = self.declared.number("scale_factor") or 1
        offset = self.declared.number("add_offset") or 0
        if (scale, offset) == (1, 0) or any(end % 1 for end in span if math.isfinite(end)):
            return span, source
        values = _unmasked(np.ravel(sample()), masked)
        values = values[np.isfinite(values)]
        if (values % 1 == 0).all() and _keeps_a_pixel(span, values):
            return span, source  # still codes
        factor = 1 / scale if abs(scale) >= 100 else scale
        low, high = sorted(end * factor + offset for end in span)
        physical = low - abs(factor) / 2, high + abs(factor) / 2
        if _keeps_a_pixel(physical, values) or not values.size:
            return physical, f"{source} {show_range(span)}, scaled as the values were"
        if _keeps_a_pixel(span, values):
            return span, source
        self.warnings.append(
            f"{self.name} has a valid range of {show_range(span)} that fits its values neither "
            "as it is nor scaled, so it was not applied. To set one, add valid=LO:HI."
        )
        return None, ""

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
        codes = _unmasked(np.ravel(sample()).view(self.dtype), masked)
        return _keeps_a_pixel(physical, codes) and not _keeps_a_pixel(span, codes)

    def recoded(self, code: float, value: float) -> tuple[float, float]:
        exact = codes_within((code, code), self.dtype)
        if exact is None and not (math.isnan(code) and self.dtype.kind == "f"):
            raise PropagateError(f"{self.name}: recode: {self.dtype.name} has no code {code}.")
        self.notes.append(f"code {show_range((code, code))} is {value:g}")
        return (code if exact is None else exact[0]), value
