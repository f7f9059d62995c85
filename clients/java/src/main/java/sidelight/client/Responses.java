package sidelight.client;

import com.google.gson.JsonObject;
import java.io.EOFException;
import java.io.IOException;
import java.net.HttpURLConnection;
import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletionException;
import java.util.function.Predicate;
import java.util.stream.Stream;

/** A route's server-sent events. After a break it goes on from the last whole one. */
final class Responses {
  private final Transport transport;
  private final String path;
  private final Map<String, ?> query;
  private final Retry retry;
  private String lastId = "";
  /** The connection's age at its last sign of life. */
  private Duration lasted = Duration.ZERO;
  private volatile Connection connection;
  private volatile boolean closed;

  Responses(Transport transport, String path, Map<String, ?> query) {
    this.transport = transport;
    this.path = path;
    this.query = new LinkedHashMap<>(query);
    retry = new Retry(transport, Duration.ZERO);
  }

  /** Waits for the first response, which holds only a cursor. That fixes where a subscription starts. */
  Responses started() {
    next(response -> true);
    return this;
  }

  Stream<JsonObject> stream(Predicate<JsonObject> wanted) {
    return Stream.generate(() -> next(wanted)).takeWhile(Objects::nonNull).onClose(this::close);
  }

  void close() {
    closed = true;
    Connection open = connection;
    if (open != null) {
      open.close();
    }
  }

  private JsonObject next(Predicate<JsonObject> wanted) {
    JsonObject found = null;
    try {
      while (found == null && !closed) {
        JsonObject response = attempt();
        found = response != null && wanted.test(response) ? response : null;
      }
      return found;
    } catch (InterruptedException interruption) {
      throw SidelightException.interrupted(interruption);
    } finally {
      if (found == null) {
        close();
      }
    }
  }

  /** Gives the next response, or null after a sign of life, a failure that may pass, or the end. */
  private JsonObject attempt() throws InterruptedException {
    if (connection == null) {
      var request = transport.request(retry.address(), path, query);
      if (!lastId.isEmpty()) {
        request.header("Last-Event-ID", lastId);
      }
      connection = new Connection(transport, request.build());
      // The caller looks at `closed` again, which another thread may have set while there was no connection.
      return null;
    }
    try {
      return read();
    } catch (IOException | CompletionException | SidelightException failure) {
      connection.close();
      connection = null;
      retry.credit(lasted, failure instanceof SidelightException);
      lasted = Duration.ZERO;
      Thread.sleep(closed ? 0 : retry.pauseMillis(failure));
      return null;
    }
  }

  private JsonObject read() throws IOException, InterruptedException {
    Map<String, String> event = connection.nextEvent();
    if (event == null) {
      if (!"true".equals(String.valueOf(query.get("catch_up_only")))) {
        throw new EOFException("the stream closed before its end");
      }
      close();
      return null;
    }
    lasted = connection.age();
    String id = event.getOrDefault("id", lastId);
    // Connecting is no progress, or a stream that always breaks would be tried for ever.
    if (!id.equals(lastId)) {
      retry.reset();
    }
    lastId = id;
    return event.containsKey("data") ? Transport.checked(HttpURLConnection.HTTP_OK, event.get("data")) : null;
  }
}
