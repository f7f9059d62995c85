package sidelight.client;

import static org.junit.Assert.assertEquals;

import com.google.protobuf.Message;
import com.google.protobuf.TextFormat;
import java.io.IOException;
import java.time.Duration;
import java.util.Map;
import java.util.Set;
import org.junit.Test;

/** Statuses of classes that protoc has made, which the client's own build does not have. */
public final class TaskStatusTest {
  private static final String FULL = "task_id {value: 't'} state: TASK_KILLED timestamp: 1700000000.25"
      + " container_status {container_id {value: 'run'}} reason: REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"
      + " healthy: false message: '" + "m".repeat(600) + "'";

  @Test
  public void bothVersionsOfAStatusPickTheSameAttempt() throws IOException {
    var expected = Set.of("framework=f", "task=t", "state=TASK_KILLED", "at=1.70000000025E9", "agent=a",
        "run=run", "reason=REASON_TASK_HEALTH_CHECK_STATUS_UPDATED", "healthy=false",
        "message=" + "m".repeat(500), "wait_seconds=5.0");
    var v0 = org.apache.mesos.Protos.TaskStatus.newBuilder();
    assertEquals(expected, query(v0, FULL + " slave_id {value: 'a'}"));
    var v1 = org.apache.mesos.v1.Protos.TaskStatus.newBuilder();
    assertEquals(expected, query(v1, FULL + " agent_id {value: 'a'}"));
  }

  @Test
  public void aFieldThatIsNotSetIsNotSentAsItsDefault() throws IOException {
    assertEquals(
        Set.of("framework=f", "task=t", "state=TASK_STARTING", "wait_seconds=5.0"),
        query(org.apache.mesos.Protos.TaskStatus.newBuilder(), "task_id {value: 't'} state: TASK_STARTING"));
  }

  private static Set<String> query(Message.Builder status, String text) throws IOException {
    TextFormat.merge(text, status);
    var server = new FakeServer(FakeServer.answer(200, "{'outcome': {}}"));
    try {
      Sidelight.at(server.url()).build().result("f", status.build(), Duration.ofSeconds(5), Map.of()).join();
      return server.query(0);
    } finally {
      server.stop();
    }
  }
}
