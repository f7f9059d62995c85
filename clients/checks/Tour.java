import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import sidelight.client.Sidelight;
import sidelight.client.SidelightException;

/** Opens each kind of call on the running task `gated`, and prints what they give. tour.py does the same. */
final class Tour {
  private Tour() {}

  public static void main(String[] args) {
    Path token = Path.of("scheduler.token");
    Path authority = Path.of("ca.pem");
    var strangers = List.of(Sidelight.at(args[0]).tokenFile(token), Sidelight.at(args[0]).caFile(authority));
    for (var stranger : strangers) {
      try {
        stranger.build().usage(Map.of());
      } catch (SidelightException failure) {
        String what = failure.getMessage().contains("certificate") ? "certificate" : "token";
        System.out.println("refused: " + failure.code() + " " + what);
      }
    }

    var sidelight = Sidelight.at(args[0]).tokenFile(token).caFile(authority).build();
    String framework = args[1];
    var result = sidelight.result(framework, "gated");
    var query = Map.of("framework", framework, "file", "stdout", "lines", true, "since", "1h");
    try (var events = sidelight.events(Map.of("framework", framework, "type", "run_ended"));
        var subscription = sidelight.subscribe(query);
        var stdout = sidelight.output(framework, "gated", Map.of())) {
      var lines = subscription.iterator();
      var output = stdout.iterator();
      System.out.print("subscribe: " + new String(lines.next().data(), UTF_8));
      var text = new StringBuilder(new String(output.next(), UTF_8));
      var usage = sidelight.usage(Map.of("framework", framework, "group_by", "task"));
      for (var row : usage.getAsJsonArray("rows")) {
        var key = row.getAsJsonObject().getAsJsonObject("key");
        System.out.println("usage: " + key.get("task_id").getAsString());
      }

      // The aggregator is now killed, the task ends, and the aggregator comes back.
      output.forEachRemaining(part -> text.append(new String(part, UTF_8)));
      System.out.print("output: " + text);
      for (var chunk = lines.next(); chunk.end().isEmpty(); chunk = lines.next()) {
        System.out.print("subscribe: " + new String(chunk.data(), UTF_8));
      }
      var event = events.findFirst().orElseThrow().getAsJsonObject("event");
      String cause = event.getAsJsonObject("outcome").get("cause").getAsString();
      System.out.println("events: " + event.get("type").getAsString() + " " + cause);
    }
    System.out.print("result: " + new String(result.join().stdout(), UTF_8));
  }
}
