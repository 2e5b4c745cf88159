"""Requests to AWS."""

import logging
import time
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.extras import require

SETTLING_SECONDS = (0.5, 1, 2, 4, 8)
RETRY_SECONDS = 5.0
# AWS is busy or out of reach. No code means that it could not be asked.
OUTAGES = ("", "InternalError", "RequestLimitExceeded", "ServiceUnavailable", "Unavailable")

log = logging.getLogger(__name__)


class CloudError(UserError):
    def __init__(self, message: str, code: str = "", reply: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reply = reply


class Cloud:
    dry_run = False

    def __init__(self, region: str) -> None:
        self._region = region
        self.patience = 0.0  # the seconds for which a request is repeated during an outage
        session = require("boto3", "aws", "EC2").Session(region_name=region)
        # Made here, since clients can be shared among threads and sessions cannot.
        self._clients = {service: session.client(service) for service in ("ec2", "iam", "s3", "service-quotas", "ssm")}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes its own clients, and finds its own credentials."""
        return type(self), (self._region,), {"patience": self.patience}

    def look(self, service: str, operation: str, **parameters: Any) -> dict[str, Any]:
        """Send a request that changes nothing."""
        return self._send_patiently(service, operation, parameters)

    def change(self, operation: str, **parameters: Any) -> dict[str, Any]:
        # A group that was just made is not known everywhere at once.
        for pause in () if operation.startswith("delete") else SETTLING_SECONDS:
            try:
                return self._send_patiently("ec2", operation, parameters)
            except CloudError as error:
                if error.code not in ("InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown"):
                    raise
                time.sleep(pause)
        return self._send_patiently("ec2", operation, parameters)

    def _send_patiently(self, service: str, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return self._send(service, operation, parameters)
            except CloudError as error:
                if error.code not in OUTAGES or time.monotonic() >= deadline:
                    raise
                log.info("%s Trying again.", error)
                time.sleep(RETRY_SECONDS)

    def _send(self, service: str, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        try:
            return getattr(self._clients[service], operation)(**parameters)
        except ClientError as error:
            message, code = str(error.response["Error"].get("Message")).rstrip("."), error.response["Error"]["Code"]
            raise CloudError(f"AWS refused {operation}: {message} ({code}).", code, error.response) from None
        except ResponseParserError:
            raise CloudError(
                f"The answer to {operation} is not one of AWS's. Check the endpoint.", "BadAnswer"
            ) from None
        except BotoCoreError as error:
            raise CloudError(f"Cannot ask AWS: {error}. Check your credentials and the network.") from None
