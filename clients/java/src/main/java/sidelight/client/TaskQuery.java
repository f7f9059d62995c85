package sidelight.client;

import java.util.LinkedHashMap;
import java.util.Map;

/**
 * Turns a TaskStatus into the parameters that pick one attempt of its task.
 *
 * <p>It goes by the names of the getters, so it links against neither Mesos nor protobuf.
 */
final class TaskQuery {
  /** The message travels in the URL, of which a proxy may take no more than 8 KiB. */
  private static final int MAX_MESSAGE_CHARACTERS = 500;

  private TaskQuery() {}

  static Map<String, Object> of(String frameworkId, Object task, boolean withReason) {
    var query = new LinkedHashMap<String, Object>();
    query.put("framework", frameworkId);
    query.put("task", task instanceof String ? task : field(task, "TaskId", "Value"));
    if (query.get("task") == null) {
      String type = task == null ? "null" : task.getClass().getName();
      throw SidelightException.invalid(type + " has no task id; give a TaskStatus or a task's id");
    }
    query.put("agent", field(task, "AgentId", "Value"));
    query.putIfAbsent("agent", field(task, "SlaveId", "Value"));
    query.put("run", field(task, "ContainerStatus", "ContainerId", "Value"));
    query.put("state", field(task, "State"));
    query.put("at", field(task, "Timestamp"));
    if (withReason) {
      query.put("reason", field(task, "Reason"));
      query.put("healthy", field(task, "Healthy"));
      var message = (String) field(task, "Message");
      if (message != null) {
        query.put("message", message.substring(0, Math.min(message.length(), MAX_MESSAGE_CHARACTERS)));
      }
    }
    return query;
  }

  /** Gives null for a field that is not set, or that this version of Mesos lacks. */
  private static Object field(Object message, String... path) {
    Object value = message;
    try {
      for (String name : path) {
        if (value == null || !(Boolean) value.getClass().getMethod("has" + name).invoke(value)) {
          return null;
        }
        value = value.getClass().getMethod("get" + name).invoke(value);
      }
      return "".equals(value) || Double.valueOf(0).equals(value) ? null : value;
    } catch (NoSuchMethodException absent) {
      return null;
    } catch (ReflectiveOperationException failure) {
      throw SidelightException.invalid("cannot read the status (" + failure + "); give Mesos's own class");
    }
  }
}
