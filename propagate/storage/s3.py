"""S3 and the stores that speak its protocol, through s3fs.

Each request is made by itself, so that it has one set of retries, one status and one ETag.
"""

from __future__ import annotations

import base64
import hashlib
import os
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from propagate.errors import optional_module
from propagate.storage.service import (
    FORBIDDEN,
    NOT_FOUND,
    PAST_THE_END,
    Changed,
    Failure,
    Listing,
    ObjectState,
    Span,
    StorageError,
    Taken,
    range_header,
    require_length,
    with_retries,
)
from propagate.storage.settings import Settings
from propagate.storage.waiting import cleaning_up, concurrently

Result = TypeVar("Result")

PART_BYTES = 2**24
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_MOST_UPLOADS = 3
_LARGEST_COPY = 5 * 10**9
_BAD_REQUEST, _CONFLICT, _CONDITION_FAILED, _NOT_IMPLEMENTED = 400, 409, 412, 501
_UPLOAD_MARK = "propagate-upload"
"""The key of a random text in an object's metadata, by which an upload knows its own work."""
_MAY_PASS = ("RequestTimeout", "ConditionalRequestConflict", "InternalError", "SlowDown")
_NOT_ABOUT_THE_OBJECT = ("NoSuchBucket", "InvalidAccessKeyId", "SignatureDoesNotMatch")


class S3Service:
    """The `Service` for s3:// addresses."""

    def __init__(self, settings: Settings, options: dict[str, Any]) -> None:
        self._settings = settings
        self._signed = _filesystem(settings, options)
        self._unsigned = None
        if settings.is_on("AWS_NO_SIGN_REQUEST") and options.keys().isdisjoint({"anon", "key"}):
            # It is set for public inputs, and the same run may have outputs of its own.
            self._unsigned = _filesystem(settings, options | {"anon": True})
        self._has_conditional_writes = True

    def state(self, address: str) -> ObjectState:
        head = self._head("read", address)
        return ObjectState(head["ContentLength"], head["ETag"].strip('"'))

    def read(self, address: str, span: Span | None, expected: ObjectState | None) -> bytes:
        from fsspec.asyn import sync

        async def fetch(filesystem: Any) -> bytes:
            answer = await filesystem._call_s3(
                "get_object", filesystem.req_kw, **_bucket_and_key(address), **range_header(span)
            )
            try:
                if expected is not None and answer["ETag"].strip('"') != expected.version:
                    raise Changed.of(address)
                return require_length(await answer["Body"].read(), span)
            finally:
                answer["Body"].close()

        try:
            content: bytes = self._retried("read", address, lambda s3: sync(s3.loop, fetch, s3))
        except StorageError as error:
            if error.status == PAST_THE_END:
                raise Changed.of(address) from None
            raise
        return content

    def listing(self, folder: str, start: str, deep: bool, most: int | None) -> Listing | None:
        try:
            return self._listing(folder, start, deep, most)
        except StorageError as error:
            if not (start and error.status == _BAD_REQUEST):
                raise
        # A directory bucket takes only prefixes that end in a slash.
        listed, prefix = self._listing(folder, "", deep, most), f"{folder.rstrip('/')}/{start}"
        return listed and {key: state for key, state in listed.items() if key.startswith(prefix)}

    def _listing(self, folder: str, start: str, deep: bool, most: int | None) -> Listing | None:
        place = _bucket_and_key(f"{folder.rstrip('/')}/{start}")
        root = "/".join(folder.split("/")[:3])
        query = {"Bucket": place["Bucket"], "Prefix": place["Key"]}
        if not deep:
            query["Delimiter"] = "/"
        listed: Listing = {}
        while most is None or len(listed) <= most:
            page = self._request("list", folder, "list_objects_v2", **query)
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):  # a console's marker for a folder
                    listed[f"{root}/{entry['Key']}"] = ObjectState(
                        entry["Size"], entry["ETag"].strip('"')
                    )
            for entry in page.get("CommonPrefixes", ()):
                listed.setdefault(f"{root}/{entry['Prefix'].removesuffix('/')}", None)
            if not page.get("IsTruncated"):
                return listed
            query["ContinuationToken"] = page["NextContinuationToken"]
        return None

    def write(
        self, address: str, source: str | bytes, overwrite: bool, before_commit: Callable[[], None]
    ) -> None:
        place, mark = _bucket_and_key(address), {_UPLOAD_MARK: uuid.uuid4().hex}

        def commit(method: str, **arguments: Any) -> None:
            before_commit()
            try:
                self._commit(address, overwrite, method, **arguments)
            except StorageError as error:
                # An earlier try may have got through, with only its answer lost.
                if error.status is not None and self._has_mark(address, mark):
                    return
                if error.status == _CONDITION_FAILED:
                    raise Taken.of(address) from None
                raise

        def upload_in_parts(path: str) -> None:
            begun = self._request(
                "write", address, "create_multipart_upload", **place, Metadata=mark
            )
            upload = {**place, "UploadId": begun["UploadId"]}
            try:
                parts = self._send_parts(address, path, upload)
                commit("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
            except BaseException:
                with cleaning_up():
                    self._request("write", address, "abort_multipart_upload", **upload)
                raise

        if isinstance(source, bytes) or os.path.getsize(source) <= PART_BYTES:
            body = source if isinstance(source, bytes) else _part_of(source, 0, PART_BYTES)
            commit("put_object", **place, **_with_checksum(body, address), Metadata=mark)
            return
        for tries_left in reversed(range(_MOST_UPLOADS)):
            try:
                upload_in_parts(source)
                return
            except StorageError as error:
                # A conflict ends an upload for good, and S3 then no longer knows of it.
                if not tries_left or error.status not in (_CONFLICT, NOT_FOUND):
                    raise

    def _commit(self, address: str, overwrite: bool, method: str, **arguments: Any) -> None:
        """Make the request by which an object appears. Without `overwrite`, it must be new."""
        if not overwrite and self._has_conditional_writes:
            try:
                self._request("write", address, method, **arguments, IfNoneMatch="*")
                return
            except StorageError as error:
                if error.status != _NOT_IMPLEMENTED:
                    raise
                self._has_conditional_writes = False
        if not overwrite and self._exists(address):
            raise Taken.of(address)
        self._request("write", address, method, **arguments)

    def _exists(self, address: str) -> bool:
        try:
            self._head("write", address)
        except StorageError as error:
            if not error.is_not_found:
                raise
            return False
        return True

    def _send_parts(self, address: str, path: str, upload: dict[str, str]) -> list[dict[str, Any]]:
        size = os.path.getsize(path)
        step = max(PART_BYTES, size // _MOST_PARTS + 1)

        def send(start: int) -> dict[str, Any]:
            part = {"PartNumber": start // step + 1}
            body = _with_checksum(_part_of(path, start, step), address)
            sent = self._request("write", address, "upload_part", **upload, **part, **body)
            return part | {"ETag": sent["ETag"]}

        return concurrently(send, range(0, size, step), _PARTS_AT_ONCE)

    def _has_mark(self, address: str, mark: dict[str, str]) -> bool:
        with cleaning_up():
            return mark[_UPLOAD_MARK] in self._head("write", address)["Metadata"].values()
        return False

    def copy(self, source: str, target: str, size: int) -> bool:
        if size > _LARGEST_COPY:
            return False
        places = {"CopySource": _bucket_and_key(source), **_bucket_and_key(target)}
        return "CopyObjectResult" in self._request("write", target, "copy_object", **places)

    def delete(self, address: str) -> None:
        self._request("delete", address, "delete_object", **_bucket_and_key(address))

    def _head(self, action: str, address: str) -> Any:
        return self._request(action, address, "head_object", **_bucket_and_key(address))

    def _request(self, action: str, address: str, method: str, **arguments: Any) -> Any:
        return self._retried(action, address, lambda s3: s3.call_s3(method, s3.req_kw, **arguments))

    def _retried(self, action: str, address: str, call: Callable[[Any], Result]) -> Result:
        """Make a call with retries. A read that is forbidden unsigned is made again, signed."""

        def request() -> Result:
            if self._unsigned is None or action not in ("read", "list"):
                return _call_or_failure(call, self._signed)
            try:
                return _call_or_failure(call, self._unsigned)
            except Failure as failure:
                if failure.status != FORBIDDEN:
                    raise
                refusal = failure
            try:
                return _call_or_failure(call, self._signed)
            except Failure as failure:
                has_no_login = failure.status is None and not failure.may_pass
                raise (refusal if has_no_login else failure) from None

        return with_retries(request, action, address, self._settings)


def _bucket_and_key(address: str) -> dict[str, str]:
    bucket, _, key = address.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _part_of(path: str, start: int, length: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def _with_checksum(body: bytes, address: str) -> dict[str, Any]:
    """A body with its MD5, which Object Lock needs. Only directory buckets refuse that."""
    if _bucket_and_key(address)["Bucket"].endswith("--x-s3"):
        return {"Body": body}
    md5 = hashlib.md5(body, usedforsecurity=False).digest()
    return {"Body": body, "ContentMD5": base64.b64encode(md5).decode()}


def _call_or_failure(call: Callable[[Any], Result], filesystem: Any) -> Result:
    """Make a call, and raise any error of s3fs or botocore as a `Failure`."""
    import aiohttp
    from botocore import exceptions

    try:
        return call(filesystem)
    except (Failure, Changed):
        raise
    except exceptions.NoCredentialsError:
        raise Failure(
            "no AWS credentials were found. To read a public bucket, set AWS_NO_SIGN_REQUEST=YES"
        ) from None
    except Exception as error:
        if isinstance(error.__cause__, exceptions.ClientError):
            raise _refusal(error.__cause__.response) from None
        of_the_network = (
            *(exceptions.ConnectionError, exceptions.HTTPClientError),
            *(exceptions.IncompleteReadError, aiohttp.ClientError, ConnectionError, TimeoutError),
        )
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        may_pass = isinstance(error, of_the_network) or "ParserError" in type(error).__name__
        if may_pass and not isinstance(error, exceptions.ConnectionError):
            reason = f"no whole answer came ({type(error).__name__})"  # its text may quote one
        raise Failure(reason, may_pass=may_pass) from None


def _refusal(response: Any) -> Failure:
    """The failure for an error response. The server's message may quote a key, and is left out."""
    code, status = response["Error"].get("Code", ""), response["ResponseMetadata"]["HTTPStatusCode"]
    failure = Failure.of_status(status, "" if code.isdigit() else code)
    failure.may_pass |= code in _MAY_PASS
    if code in _NOT_ABOUT_THE_OBJECT:
        failure.status = None
    return failure


def _filesystem(settings: Settings, options: dict[str, Any]) -> Any:
    """An s3fs client with the user's options, and else what is set for GDAL or AWS's tools."""
    s3fs, text = optional_module("s3fs", "cloud", "an s3:// address"), settings.text
    client = dict(options.get("client_kwargs") or {})
    defaults: dict[str, Any] = {"requester_pays": text("AWS_REQUEST_PAYER").lower() == "requester"}
    own_login = {"key", "username", "profile", "session", "aws_access_key_id"} & {*options, *client}
    if not (own_login or options.get("anon")):
        defaults |= _login_in(settings)
    endpoint = text("AWS_S3_ENDPOINT") or text("AWS_ENDPOINT_URL_S3") or text("AWS_ENDPOINT_URL")
    if endpoint and "endpoint_url" not in client:
        scheme = "https" if settings.is_on("AWS_HTTPS", default=True) else "http"
        defaults["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if region := text("AWS_REGION") or text("AWS_DEFAULT_REGION"):
        client.setdefault("region_name", region)
    fixed = {
        "client_kwargs": client,
        "config_kwargs": _botocore_config(settings) | options.get("config_kwargs", {}),
        "skip_instance_cache": True,
    }
    filesystem = s3fs.S3FileSystem(**(defaults | options | fixed))
    filesystem.retries = 1
    return filesystem


def _login_in(settings: Settings) -> dict[str, str | None]:
    """The keys, or else the profile, as s3fs takes them. Empty if neither is set."""
    if key := settings.text("AWS_ACCESS_KEY_ID"):
        return {
            "key": key,
            "secret": settings.text("AWS_SECRET_ACCESS_KEY"),
            "token": settings.text("AWS_SESSION_TOKEN") or None,
        }
    profile = settings.text("AWS_PROFILE")
    return {"profile": profile} if profile else {}


def _botocore_config(settings: Settings) -> dict[str, object]:
    config: dict[str, object] = {
        "retries": {"total_max_attempts": 1},
        "connect_timeout": settings.number("GDAL_HTTP_CONNECTTIMEOUT") or None,
        "read_timeout": settings.number("GDAL_HTTP_LOW_SPEED_TIME") or None,
        "max_pool_connections": 64,
        # Other stores than Amazon's refuse the checksums that it has added.
        "request_checksum_calculation": "when_required",
    }
    if settings.text("AWS_VIRTUAL_HOSTING"):
        style = "virtual" if settings.is_on("AWS_VIRTUAL_HOSTING") else "path"
        config["s3"] = {"addressing_style": style}
    return config
