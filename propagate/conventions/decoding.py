"""Work out a band's encoding from what its file says and what the user says."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from propagate.conventions.band_metadata import (
    FILL_TAGS,
    LEAST_DIVISOR,
    BandMetadata,
    Sample,
    ScaleError,
    doubtful_scales,
    tag_numbers,
)
from propagate.conventions.products import unused_tag_warnings, with_conventions
from propagate.conventions.screening import PRESUMED_FILL, Screen
from propagate.conventions.spec import FileSpec, show_range
from propagate.conventions.valid_range import VALID_RANGE_TAGS, ValidRange, tagged_valid_range
from propagate.errors import PropagateError
from propagate.numerics.arrays import DType
from propagate.numerics.encoding import Encoding, Range, codes_outside, codes_within, nodata_codes

OTHER_NODATA = (
    *("nodatavals", "nodata_value", "no_data", "no_data_value", "NoDataValue", "NODATA_value"),
    *("fill_value", "FillValue", "_fillvalue", "MissingValue", "data_ignore_value"),
)
"""Other libraries' names for the nodata code, on an array or in a store."""
PACKING_ATTRIBUTES = (
    *OTHER_NODATA,
    *("scale_factor", "add_offset", *FILL_TAGS, "nodata", *VALID_RANGE_TAGS, "_Unsigned"),
)
"""The attributes by which an array's numbers are codes that need decoding."""
_DEFAULT_FILL = "the format's default"
_MOST_LISTED = 256
"""A range in `keep=` of up to this many codes names each of them, even a nodata code."""


@dataclass(frozen=True)
class Decoding:
    """An encoding, with where each part came from and what looks wrong."""

    encoding: Encoding
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    screen: Screen = Screen()  # noqa: RUF009

    @property
    def as_stated(self) -> Encoding:
        """The encoding without what was only presumed, which is no part of an input's identity."""
        masked = self.encoding.masked
        return replace(self.encoding, masked=masked[:-1] if self.screen.presumes_fill else masked)


def require_real(dtype: DType | str, name: str) -> None:
    if "complex" in str(dtype):
        raise PropagateError(
            f"{name} holds complex values ({dtype}). Convert it to power or amplitude first."
        )
    if np.dtype(dtype).kind not in "biuf":
        raise PropagateError(f"{name} holds {dtype} values, which are not numbers.")


def decoding(
    declared: BandMetadata,
    spec: FileSpec,
    name: str,
    sample: Sample | None = None,
    keeping: FileSpec | None = None,
) -> Decoding:
    """A band's encoding, in which the user's keys come before what the file says.

    `name` is for messages. `sample` settles what the tags leave open, such as whether a valid
    range is of codes or of values. `keeping` is for `_bits_decoding`, which takes `keep=` and
    `bits=` out of `spec`, though they still decide which nodata codes are kept.
    """
    if spec.bits is not None:
        return _bits_decoding(declared, spec, spec.bits, name)
    declared = with_conventions(declared, spec)
    sample = None if sample is None else cache(sample)
    parts = _EncodingParts(declared, spec, name)

    file_scaling = parts.file_scaling()
    scale, offset = parts.scale_and_offset(file_scaling)
    if spec.scale is None and sample is not None:
        parts.warnings += _warnings_of_packed_floats(declared, name, sample)
    if declared.code_shift:
        offset += declared.code_shift * scale

    nodata = parts.nodata(keeping or spec)
    valid = parts.valid_range(file_scaling, nodata, sample)
    masked = nodata + ([] if valid is None else codes_outside(valid, declared.code_dtype))
    recode = tuple(parts.recoded(code, value) for code, value in spec.recode)
    settled = (*(nodata if spec.valid is None else masked), *((code, code) for code, _ in recode))
    screen = Screen(
        for_fills=declared.is_of_a_file and not (None in spec.nodata or spec.valid or spec.keep),
        presumes_fill=parts.presumes_fill(file_scaling, [*masked, *settled]),
        nodata=settled,
        valid=valid if spec.valid is None else None,
        is_undeclared=declared.is_of_a_file and not (spec.nodata or valid or parts.states_nodata),
        is_packed=file_scaling.is_packed,
    )
    if screen.presumes_fill:
        masked.append((PRESUMED_FILL, PRESUMED_FILL))
    if spec.clip is not None:
        parts.notes.append(f"clipped to {show_range(spec.clip)}")
    keep = _codes_to_keep(spec.keep, declared.code_dtype, name)
    parts.notes += _notes_on_keep(spec)

    encoding = Encoding(scale, offset, tuple(dict.fromkeys(masked)), spec.clip, recode, keep=keep)
    more_warnings = [*declared.warnings, *unused_tag_warnings(declared, encoding, spec)]
    warnings = (*parts.warnings, *(f"{name} {text}" for text in more_warnings))
    return Decoding(encoding, (*parts.notes, *declared.notes), warnings, screen)


def _bits_decoding(
    declared: BandMetadata, spec: FileSpec, bits: tuple[int, int], name: str
) -> Decoding:
    """The decoding for `bits=`, which takes a field of flags out of the unscaled codes."""
    (first, last), dtype = bits, declared.code_dtype
    if dtype.kind not in "iu" or last >= 8 * dtype.itemsize:
        cause = f"has no bit {last}" if dtype.kind in "iu" else "has no bits to take"
        raise PropagateError(
            f"{name} holds {dtype.name}, which {cause}. Give bits= to a file of flags."
        )
    largest = 2 ** (last + 1 - first) - 1
    if beyond := [span for span in spec.keep if span[0] > largest]:
        raise PropagateError(
            f"{name}: bits {show_range(bits)} give 0 to {largest}, and never the "
            f"{show_range(beyond[0])} of keep=. They are shifted down before they are compared."
        )
    within_field = tuple((low, min(high, largest)) for low, high in spec.keep)
    keep = _codes_to_keep(within_field, np.dtype("u8"), name)
    unscaled = replace(spec, bits=None, keep=(), scale=1.0, offset=0.0)
    codes = decoding(replace(declared, is_of_a_file=False), unscaled, name, keeping=spec)
    notes = [note for note in codes.notes if not note.startswith(("scale", "offset"))]
    notes += [f"bits {show_range(bits)}", *_notes_on_keep(spec)]
    encoding = replace(codes.encoding, offset=0.0, bits=bits, keep=keep)
    return Decoding(encoding, tuple(notes), codes.warnings)


def _is_named_by_keep(code: float, spec: FileSpec) -> bool:
    """Whether `keep=` means this very code, and does not merely reach over it, as `50:` does.

    With `bits=`, a code that has other bits set is not meant: that is how fills are flagged.
    """
    if spec.bits is not None:
        code, lower_bits = divmod(code, 2 ** spec.bits[0])
        if lower_bits or not 0 <= code < 2 ** (spec.bits[1] + 1 - spec.bits[0]):
            return False
    return any(
        math.isfinite(code) and (code in (low, high) or low < code < high < low + _MOST_LISTED)
        for low, high in spec.keep
    )


def _codes_to_keep(spans: tuple[Range, ...], dtype: DType, name: str) -> tuple[Range, ...] | None:
    ranges = [codes_within(span, dtype) for span in spans]
    if None in ranges:
        lacking = show_range(spans[ranges.index(None)])
        raise PropagateError(f"{name}: keep: {dtype.name} has no code {lacking}.")
    return tuple(filter(None, ranges)) or None


def _notes_on_keep(spec: FileSpec) -> list[str]:
    return [f"only {' and '.join(map(show_range, spec.keep))} kept"] if spec.keep else []


def _warnings_of_packed_floats(declared: BandMetadata, name: str, sample: Sample) -> list[str]:
    """Warn of whole floats with a scale tag: they may be codes that were only cast to floats."""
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


class _Scaling(NamedTuple):
    scale: float
    offset: float
    source: str
    """Where the file states them, for a note."""

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)


class _EncodingParts:
    """Works out each part of one band's encoding, and gathers the notes and warnings on them."""

    def __init__(self, declared: BandMetadata, spec: FileSpec, name: str) -> None:
        self.declared, self.spec, self.name = declared, spec, name
        self.dtype = declared.code_dtype
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def file_scaling(self) -> _Scaling:
        """The file's scale and offset: the band's own, or else those in its tags."""
        declared, spec = self.declared, self.spec
        if declared.is_scaled:
            return _Scaling(declared.scale, declared.offset, declared.packing_source)
        if self.dtype.kind == "f" and not declared.cf:
            parts = ("scale_factor", 1, spec.scale), ("add_offset", 0, spec.offset)
            for tag, neutral, by_user in parts:
                if tag_numbers(declared.tags.get(tag, neutral)) != [neutral] and by_user is None:
                    self.notes.append(f"tag {tag} not applied to floats")
            return _Scaling(1.0, 0.0, "")
        scale = self._tagged("scale_factor", "scale=", spec.scale, neutral=1)
        if scale == 1 and spec.scale is None and self.dtype.kind != "f":
            self._refuse_other_scales()
        return _Scaling(scale, self._tagged("add_offset", "offset=", spec.offset, neutral=0), "tag")

    def _tagged(self, tag: str, key: str, by_user: float | None, neutral: float) -> float:
        """The number in a tag. One that cannot be read is no error if the user has replaced it."""
        try:
            numbers = self.declared.require_numbers(tag, 1, self.name, key)
        except PropagateError:
            if by_user is None:
                raise
            return neutral
        return float(numbers[0] if numbers else neutral)

    def _refuse_other_scales(self) -> None:
        for tag, number in doubtful_scales(self.declared.tags).items():
            raise ScaleError(
                f"{self.name} holds integers and has the tag {tag}={number:g}, which is not a "
                f"standard scale and may be a factor or a divisor. Add scale={number:g} to "
                f"multiply, scale={1 / number:g} to divide, or scale=1 for the stored values "
                "(on an array, set attrs['scale_factor'] and remove that tag)."
            )

    def scale_and_offset(self, file_scaling: _Scaling) -> tuple[float, float]:
        """The scale and offset to apply: each is the user's if given, and else the file's."""
        spec, name = self.spec, self.name
        scale = file_scaling.scale if spec.scale is None else spec.scale
        offset = file_scaling.offset if spec.offset is None else spec.offset
        gives_scale_alone = spec.scale is not None and spec.offset is None
        if self.declared.offset_is_in_codes and offset and gives_scale_alone:
            # scale=1 asks for the codes.
            offset = 0 if scale == 1 else offset / file_scaling.scale * scale
            if offset:
                self.warnings.append(
                    f"{name} has an offset of its own, which was applied with your scale as "
                    f"offset={offset:.9g}. Leave the scale out, or give both."
                )
        if not (math.isfinite(scale) and math.isfinite(offset) and scale):
            raise ScaleError(
                f"{name} declares scale {scale} and offset {offset}. "
                "Replace them with scale= and offset=."
            )
        if scale != 1 or spec.scale is not None:
            source = file_scaling.source if spec.scale is None else "given"
            self.notes.append(f"scale {scale:.9g} ({source})")
        if offset != 0 or spec.offset is not None:
            source = file_scaling.source if spec.offset is None else "given"
            self.notes.append(f"offset {offset:.9g} ({source})")
        if abs(scale) >= LEAST_DIVISOR and spec.scale is None:
            self.warnings.append(
                f"{name} has a scale of {scale:g}, which was applied as a factor. Some products, "
                f"such as MODIS, store a divisor there: if so, add scale={1 / scale:g}."
            )
        return scale, offset

    def nodata(self, keeping: FileSpec) -> list[Range]:
        """The codes to mask: the file's, unless `nodata=none` drops those, and then the user's."""
        masked = []
        if None not in self.spec.nodata:
            distinct: dict[str, tuple[float, str]] = {}
            for code, source in self._file_nodata():
                distinct.setdefault(show_range((code, code)), (code, source))
            for code, source in distinct.values():
                if _is_named_by_keep(code, keeping):
                    self.notes.append(f"nodata {code:.9g} ({source}) is kept")
                else:
                    masked += self._codes_in((code, code), source)
        for span in filter(None, self.spec.nodata):
            masked += self._codes_in(span, "given")
        return masked

    def _file_nodata(self) -> Iterator[tuple[float, str]]:
        """Each nodata code that the file states, with where it does."""
        declared = self.declared
        if declared.nodata is not None:
            yield declared.as_code(declared.nodata), "the band's own"
        if declared.default_fill is not None:
            yield declared.default_fill, _DEFAULT_FILL
        for tag in (*FILL_TAGS, "nodata") if declared.cf else FILL_TAGS:
            for code in declared.require_codes(tag, None, self.name, "nodata=none,nodata=CODE"):
                yield code, f"tag {tag}"
        if declared.cf:
            for tag in OTHER_NODATA:
                if (number := declared.number(tag)) is not None:
                    yield declared.as_code(number), f"tag {tag}"
            per_band = set(tag_numbers(declared.tags.get("nodatavals", "")) or ())
            if len(per_band) == 1:
                yield declared.as_code(per_band.pop()), "tag nodatavals"
        for number, source in declared.more_nodata:
            yield declared.as_code(number), source

    def _codes_in(self, span: Range, source: str) -> list[Range]:
        """The codes that a range of nodata masks, if the band's type has any such."""
        codes = nodata_codes(span, self.dtype)
        matches_nothing = codes is None and not (math.isnan(span[0]) and self.dtype.kind == "f")
        remark = f", which no {self.dtype.name} matches" if matches_nothing else ""
        self.notes.append(f"nodata {show_range(span)} ({source}{remark})")
        return [] if codes is None else [codes]

    @property
    def states_nodata(self) -> bool:
        return any(source != _DEFAULT_FILL for _, source in self._file_nodata())

    def presumes_fill(self, file_scaling: _Scaling, settled: list[Range]) -> bool:
        """Whether -9999 is nodata without anyone having said so."""
        fill = PRESUMED_FILL
        return (
            self.declared.is_of_a_file
            and codes_within((fill, fill), self.dtype) == (fill, fill)
            and not (None in self.spec.nodata or self.states_nodata or file_scaling.is_packed)
            and not any(low <= fill <= high for low, high in settled)
            and not _is_named_by_keep(fill, self.spec)
        )

    def valid_range(
        self, file_scaling: _Scaling, masked: list[Range], sample: Sample | None
    ) -> Range | None:
        """The user's range of valid codes, or else the file's."""
        if self.spec.valid is not None:
            valid = ValidRange(self.spec.valid, "given")
        else:
            valid = tagged_valid_range(
                self.declared, self.name, file_scaling.scale, file_scaling.offset, masked, sample
            )
        self.warnings += valid.warnings
        if valid.codes is not None:
            self.notes.append(f"valid {show_range(valid.codes)} ({valid.source})")
        return valid.codes

    def recoded(self, code: float, value: float) -> tuple[float, float]:
        """One pair of `recode=`, with the code as the band's type has it."""
        exact = codes_within((code, code), self.dtype)
        if exact is None and not (math.isnan(code) and self.dtype.kind == "f"):
            raise PropagateError(f"{self.name}: recode: {self.dtype.name} has no code {code}.")
        self.notes.append(f"code {show_range((code, code))} is {value:g}")
        return (code if exact is None else exact[0]), value
