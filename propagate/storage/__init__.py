"""Bytes on servers and in buckets: settings, requests that are tried again, and versions."""
