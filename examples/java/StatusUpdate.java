import org.apache.mesos.Protos.TaskStatus;
import sidelight.client.Result;
import sidelight.client.Sidelight;

/** The part of a scheduler that gets a task's result. It needs Mesos's own classes to compile. */
abstract class StatusUpdate {
  private final Sidelight sidelight = Sidelight.at("http://127.0.0.1:7450").build();

  /** Call it from {@code Scheduler.statusUpdate} with a terminal status. It returns at once. */
  void taskEnded(String frameworkId, TaskStatus status) {
    sidelight.result(frameworkId, status).whenComplete((result, failure) -> decide(status, result, failure));
  }

  /** Takes either the result or the failure, usually on another thread than the driver's. */
  abstract void decide(TaskStatus status, Result result, Throwable failure);
}
