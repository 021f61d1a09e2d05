"""The ROS 2 lifecycle node, which subscribes to ~/input and publishes labeled clouds on ~/labeled."""

import logging
import sys
import time
import traceback
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.parameter import Parameter
from rclpy.publisher import Publisher
from rclpy.utilities import get_rmw_implementation_identifier, remove_ros_args
from std_msgs.msg import Header
from std_srvs.srv import Trigger

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.signals import restore_keyboard_interrupt
from lidar_seg_ros.ros.dds import find_shared_memory_warning, find_socket_buffer_advice
from lidar_seg_ros.ros.diagnostics import NodeDiagnostics
from lidar_seg_ros.ros.latest_item_worker import LatestItemWorker
from lidar_seg_ros.ros.log_handler import forward_package_logs
from lidar_seg_ros.ros.output_worker import OutputWorker
from lidar_seg_ros.ros.parameters import CONFIGURE_TIME_PARAMETERS, Parameters, declare_parameters, parse_overrides
from lidar_seg_ros.ros.process import run_program, spin_node
from lidar_seg_ros.ros.publishers import OutputPublishers
from lidar_seg_ros.ros.subscription import MatchingSubscription, ReceivedCloud
from lidar_seg_ros.ros.transform_listener import TRANSFORM_PARAMETERS, TransformListener

if TYPE_CHECKING:
    from lidar_seg_ros.ros.cloud_processor import CloudProcessor, SegmentedCloud

logger = logging.getLogger("lidar_seg_ros.ros.node")  # __name__ is "__main__" under `python -m`

NODE_NAME = "lidar_seg"
_DIAGNOSTICS_PERIOD_S = 1.0
_INPUT_TIMEOUT_S = 3.0
SUCCESS = TransitionCallbackReturn.SUCCESS
FAILURE = TransitionCallbackReturn.FAILURE


class SegNode(LifecycleNode):  # type: ignore[misc]
    def __init__(self, parameter_overrides: list[Parameter]) -> None:
        super().__init__(NODE_NAME, parameter_overrides=parameter_overrides)
        self._guard_change_state_service()
        with forward_package_logs(self.get_logger()):
            self.parameters = declare_parameters(self)
        self.add_on_set_parameters_callback(self._on_set_parameters)
        self._diagnostics = NodeDiagnostics()
        self._last_receive_time = 0.0
        # Created by on_configure and released by on_cleanup.
        self._configured_resources = ExitStack()
        self._processor: CloudProcessor | None = None
        self._transform_listener: TransformListener
        self._output_publishers: OutputPublishers
        self._diagnostics_publisher: Publisher
        # Created by on_activate and released by on_deactivate.
        self._active_resources = ExitStack()
        self._worker: LatestItemWorker[ReceivedCloud]
        self._output_worker: OutputWorker[SegmentedCloud]
        self._input_subscription: MatchingSubscription

    def on_configure(self, _: LifecycleState) -> TransitionCallbackReturn:
        logger.info("loading the model and kernels; the first start is slower, because it compiles them")
        resources = self._configured_resources
        try:
            self._transform_listener = TransformListener(self, self.parameters)
            resources.callback(lambda: self._transform_listener.close())  # a parameter change replaces it
            # Importing torch takes seconds, so it is deferred until the stop handler is installed.
            from lidar_seg_ros.ros.cloud_processor import CloudProcessor

            with restore_keyboard_interrupt():
                self._processor = CloudProcessor(self.parameters)
        except Exception as error:  # rclpy would discard it without logging
            logger.error(_format_error(error))
            resources.close()
            return FAILURE
        resources.callback(self._processor.close)
        self._output_publishers = OutputPublishers(self, self._processor.classes)
        resources.callback(self._output_publishers.close)
        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        resources.callback(self.destroy_publisher, self._diagnostics_publisher)
        reset_service = self.create_service(Trigger, "~/reset_adaptation", self._on_reset_adaptation)
        resources.callback(self.destroy_service, reset_service)
        return SUCCESS

    def on_activate(self, _: LifecycleState) -> TransitionCallbackReturn:
        resources = self._active_resources
        self._output_worker = OutputWorker(self._publish_cloud)
        resources.callback(self._output_worker.close)
        self._worker = LatestItemWorker(self._segment_cloud, self._diagnostics.record_dropped)
        resources.callback(self._worker.close)
        self._last_receive_time = time.monotonic()
        self._input_subscription = MatchingSubscription(self, "~/input", self._on_cloud)
        resources.callback(self._input_subscription.close)
        # ROS time pauses with a simulation and jumps back when a bag loops.
        timer = self.create_timer(_DIAGNOSTICS_PERIOD_S, self._on_timer, clock=Clock(clock_type=ClockType.STEADY_TIME))
        resources.callback(self.destroy_timer, timer)
        return SUCCESS

    def on_deactivate(self, _: LifecycleState) -> TransitionCallbackReturn:
        self._active_resources.close()
        return SUCCESS

    def on_cleanup(self, _: LifecycleState | None = None) -> TransitionCallbackReturn:
        self._active_resources.close()
        self._configured_resources.close()
        self._processor = None
        return SUCCESS

    on_shutdown = on_error = on_cleanup

    def _on_cloud(self, cloud: ReceivedCloud) -> None:
        self._last_receive_time = cloud.receive_time
        self._diagnostics.record_received()
        self._worker.submit_item(cloud.frame, cloud)

    def _segment_cloud(self, cloud: ReceivedCloud) -> None:
        assert self._processor is not None
        with self._record_rejection():
            self._output_worker.submit_item(self._processor.segment_cloud(cloud, self._transform_listener))

    def _publish_cloud(self, cloud: "SegmentedCloud") -> None:
        assert self._processor is not None
        with self._record_rejection():
            stage_durations_ms = self._processor.publish_cloud(cloud, self._output_publishers)
            warnings = [*cloud.transform_warnings, *cloud.result.warnings]
            frame = cloud.message.header.frame_id
            self._diagnostics.record_processed(frame, stage_durations_ms, warnings, self.parameters.deadline_ms)

    @contextmanager
    def _record_rejection(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an uncaught exception would terminate the thread
            self._diagnostics.record_rejected(str(error))
            logger.warning("rejected a cloud: %s", _format_error(error))

    def _guard_change_state_service(self) -> None:
        """Refuse an invalid transition id, for which the rclpy of Humble and Jazzy raises in the executor."""
        service = next(service for service in self.services if service.srv_type is ChangeState)
        change_state = service.callback

        def on_change_state(request: ChangeState.Request, response: ChangeState.Response) -> ChangeState.Response:
            valid_ids = [transition[0] for transition in self._state_machine.available_transitions]
            if request.transition.label or request.transition.id in valid_ids:
                return change_state(request, response)
            hint = ". Under a lifecycle manager, set parameter autostart to false" if self.parameters.autostart else ""
            state = self._state_machine.current_state[1]
            logger.error(f"refused transition {request.transition.id}: state {state} allows {valid_ids}{hint}")
            response.success = False
            return response

        service.callback = on_change_state

    def _on_timer(self) -> None:
        assert self._processor is not None
        self._processor.poll_adaptation()
        timeout_reason = None
        if time.monotonic() - self._last_receive_time > _INPUT_TIMEOUT_S:
            timeout_reason = self._input_subscription.diagnose_input_timeout()
            logger.warning(timeout_reason)
        status_name = f"{self.get_fully_qualified_name().lstrip('/')}: segmentation"
        status = self._diagnostics.build_status(status_name, timeout_reason, self._processor.get_diagnostic_values())
        header = Header(stamp=self.get_clock().now().to_msg())
        self._diagnostics_publisher.publish(DiagnosticArray(header=header, status=[status]))

    def _on_set_parameters(self, changes: list[Parameter]) -> SetParametersResult:
        try:
            parameters = self.parameters.replace_values({change.name: change.value for change in changes})
            if self._processor:
                for name in CONFIGURE_TIME_PARAMETERS:
                    if parameters.differs_from(self.parameters, name):
                        raise InputError(f"parameter {name} can change only while the node is unconfigured")
                self._apply_parameters(self._processor, parameters)
        except (InputError, OSError) as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.parameters = parameters
        return SetParametersResult(successful=True)

    def _apply_parameters(self, processor: "CloudProcessor", parameters: Parameters) -> None:
        """Apply `parameters` to the processor and the transform listener, or raise and change neither."""
        if not parameters.differs_from(self.parameters, *TRANSFORM_PARAMETERS):
            processor.apply_parameters(parameters)
            return
        unused_listener = TransformListener(self, parameters)
        try:
            processor.apply_parameters(parameters)
            self._transform_listener, unused_listener = unused_listener, self._transform_listener
        finally:
            unused_listener.close()

    def _on_reset_adaptation(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        assert self._processor is not None
        try:
            self._processor.reset_adaptation()
        except (InputError, OSError) as error:  # the beam_layout file may have been deleted
            response.message = str(error)
        else:
            response.success = True
            response.message = f"adaptation: {self._processor.get_diagnostic_values()['adaptation']}"
        return response


def _format_error(error: Exception) -> str:
    """Return the message of an input or OS error, and the traceback of any other."""
    return str(error) if isinstance(error, InputError | OSError) else "".join(traceback.format_exception(error))


def _run_node() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a parameter; unlike `-p`, this takes precedence over every block of a parameter file",
    )
    node = SegNode(parse_overrides(parser.parse_args(remove_ros_args(sys.argv)[1:]).override))
    with forward_package_logs(node.get_logger()):
        rmw = get_rmw_implementation_identifier()
        if warning := find_shared_memory_warning(rmw):
            logger.warning(warning)
        if advice := find_socket_buffer_advice(rmw):
            logger.info(advice)
        try:
            autostart = node.parameters.autostart
            if autostart and (node.trigger_configure() != SUCCESS or node.trigger_activate() != SUCCESS):
                raise InputError("autostart failed: the node could not be configured and activated")
            spin_node(node)
        finally:
            node.on_cleanup()


def main() -> int:
    return run_program(NODE_NAME, _run_node)


if __name__ == "__main__":
    sys.exit(main())
