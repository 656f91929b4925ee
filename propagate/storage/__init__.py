"""Bytes on disks, on servers and in buckets: settings, retries, versions, locks and drafts."""
