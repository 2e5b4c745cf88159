"""Requests to AWS. In a dry run each is printed, and only those that change nothing are sent."""

import json
import time
from collections import defaultdict
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.extras import require

SETTLING_SECONDS = (0.5, 1, 2, 4, 8)
_ADVICE = {
    "InsufficientInstanceCapacity": " Try later, or set `subnet` to one in another zone.",
    "VcpuLimitExceeded": " Ask for a higher quota for this family of instances.",
}


class CloudError(UserError):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Cloud:
    def __init__(self, region: str) -> None:
        self.dry_run = False
        session = require("boto3", "aws", "EC2").Session(region_name=region)
        # Made here, since clients can be shared among threads and sessions cannot.
        self._clients = {service: session.client(service) for service in ("ec2", "iam", "ssm")}

    def look(self, service: str, operation: str, **parameters: Any) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        self._show(service, operation, parameters)
        try:
            return getattr(self._clients[service], operation)(**parameters)
        except ClientError as error:
            problem = error.response["Error"]
            raise CloudError(
                f"AWS refused {operation}: {problem.get('Message')} ({problem['Code']})."
                + _ADVICE.get(problem["Code"], ""),
                problem["Code"],
            ) from None
        except ResponseParserError:
            raise CloudError(
                f"The answer to {operation} is not one of AWS's. Check the endpoint.", "BadAnswer"
            ) from None
        except BotoCoreError as error:
            raise CloudError(f"Cannot ask AWS: {error}. Check your credentials and the network.") from None

    def change(self, operation: str, **parameters: Any) -> dict[str, Any]:
        if self.dry_run:
            self._show("ec2", operation, parameters)
            return defaultdict(lambda: "<new>", Instances=[])
        # A group that was just made is not known everywhere at once.
        for pause in () if operation.startswith("delete") else SETTLING_SECONDS:
            try:
                return self.look("ec2", operation, **parameters)
            except CloudError as error:
                if error.code not in ("InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown"):
                    raise
                time.sleep(pause)
        return self.look("ec2", operation, **parameters)

    def _show(self, service: str, operation: str, parameters: dict[str, Any]) -> None:
        if self.dry_run:
            print(f"aws {service} {operation.replace('_', '-')} {json.dumps(parameters)}")
