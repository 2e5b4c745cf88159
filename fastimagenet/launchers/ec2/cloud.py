"""Requests to AWS, and the stand-in that prints them in a dry run."""

import datetime
import json
import logging
import time
from typing import Any

from fastimagenet.errors import UserError, require

log = logging.getLogger(__name__)

# A group that was just made is not known everywhere at once.
UNKNOWN_GROUP = ("InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown")
SETTLING_SECONDS = (0.5, 1, 2, 4, 8)
RETRY_SECONDS = 5.0
# AWS is busy or out of reach. No code means that it could not be asked.
OUTAGES = ("", "InternalError", "RequestLimitExceeded", "ServiceUnavailable", "Unavailable")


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
        return self._send_patiently("ec2", operation, parameters)

    def _send_patiently(self, service: str, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        deadline = time.monotonic() + self.patience
        pauses = [] if operation.startswith("delete") else list(SETTLING_SECONDS)
        while True:
            try:
                return self._send(service, operation, parameters)
            except CloudError as error:
                if error.code in UNKNOWN_GROUP and pauses:
                    time.sleep(pauses.pop(0))
                elif error.code in OUTAGES and time.monotonic() < deadline:
                    log.info("%s Trying again.", error)
                    time.sleep(RETRY_SECONDS)
                else:
                    raise

    def _send(self, service: str, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        try:
            return getattr(self._clients[service], operation)(**parameters)
        except ClientError as error:
            message = str(error.response["Error"].get("Message")).rstrip(".")
            code = error.response["Error"]["Code"]
            raise CloudError(f"AWS refused {operation}: {message} ({code}).", code, error.response) from None
        except ResponseParserError:
            raise CloudError(
                f"The answer to {operation} is not one of AWS's. Check the endpoint.", "BadAnswer"
            ) from None
        except BotoCoreError as error:
            raise CloudError(f"Cannot ask AWS: {error}. Check your credentials and the network.") from None


class DryRunCloud(Cloud):
    dry_run = True

    def __init__(self, region: str) -> None:
        super().__init__(region)
        self._replies: dict[str, dict[str, Any]] = {}  # what AWS would answer, had the changes been made

    def look(self, service: str, operation: str, **parameters: Any) -> dict[str, Any]:
        _show(service, operation, parameters)
        return self._replies.get(operation) or super().look(service, operation, **parameters)

    def change(self, operation: str, **parameters: Any) -> dict[str, Any]:
        _show("ec2", operation, parameters)
        made: dict[str, Any] = {"GroupId": "<new>", "GroupName": parameters.get("GroupName"), "Tags": []}
        if operation == "create_security_group":
            self._replies["describe_security_groups"] = {"SecurityGroups": [made]}
        elif operation == "create_placement_group":
            self._replies["describe_placement_groups"] = {"PlacementGroups": [made]}
        elif operation == "terminate_instances":
            self._replies["describe_instances"] = {"Reservations": []}
        elif operation == "run_instances":
            self._check_permission(parameters)
            now = datetime.datetime.now(datetime.UTC)
            made["Instances"] = [
                {"InstanceId": name, "PrivateIpAddress": name, "State": {"Name": "running"}, "LaunchTime": now}
                for name in (f"node{number}" for number in range(parameters["MaxCount"]))
            ]
            self._replies["describe_instances"] = {"Reservations": [made]}
        return made

    def _check_permission(self, request: dict[str, Any]) -> None:
        """Send the request as EC2's own dry run, without the groups, which do not exist."""
        interfaces = [{**each, "Groups": []} for each in request["NetworkInterfaces"]]
        placement = {} if "describe_placement_groups" in self._replies else request.get("Placement", {})
        changes = {"NetworkInterfaces": interfaces, "Placement": placement, "DryRun": True}
        try:
            self._send("ec2", "run_instances", request | changes)
        except CloudError as error:
            if error.code != "DryRunOperation":
                log.warning("The launch would probably fail. %s", error)


def _show(service: str, operation: str, parameters: dict[str, Any]) -> None:
    print(f"aws {service} {operation.replace('_', '-')} {json.dumps(parameters)}")
