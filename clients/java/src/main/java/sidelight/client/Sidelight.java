package sidelight.client;

import com.google.gson.JsonObject;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.function.Consumer;
import java.util.function.Supplier;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import javax.net.ssl.SSLContext;

/**
 * Calls a Sidelight aggregator, or any of several that share a store. Threads may share one client.
 *
 * <p>A {@code query} holds the fields of a call's request and of its selector, as in {@code
 * Map.of("framework", "batch", "group_by", List.of("app", "role"))}. A {@code task} is a task's id, or the
 * {@code TaskStatus} of any version of Mesos. Every failure is a {@link SidelightException}.
 *
 * <p>A stream blocks while it waits, and holds a connection until it ends or is closed. Any thread may close
 * it. It must not be made parallel.
 */
public final class Sidelight {
  private static final Duration DEFAULT_WAIT = Duration.ofSeconds(60);
  /** However late a retry comes, it leaves the sidecars this long to report to a restarted aggregator. */
  private static final long MIN_RETRY_WAIT_MILLIS = 30_000;

  private final Transport transport;

  private Sidelight(Transport transport) {
    this.transport = transport;
  }

  /** Takes addresses such as {@code https://monitor:7450}, one by one or between commas. */
  public static Builder at(String... addresses) {
    return new Builder(addresses);
  }

  /** Returns at once. The future waits for up to a minute for the task to end. */
  public CompletableFuture<Result> result(String frameworkId, Object task) {
    return result(frameworkId, task, DEFAULT_WAIT, Map.of());
  }

  /** Returns at once. The future waits for up to {@code wait} for the task to end. */
  public CompletableFuture<Result> result(
      String frameworkId, Object task, Duration wait, Map<String, ?> query) {
    if (wait.isNegative() || query.containsKey("wait_seconds")) {
      throw SidelightException.invalid("give the time to wait only as the argument, and as zero or more");
    }
    var request = TaskQuery.of(frameworkId, task, true);
    request.putAll(query);
    long startNanos = System.nanoTime();
    Supplier<Map<String, ?>> withTimeLeft = () -> {
      long left = wait.minusNanos(System.nanoTime() - startNanos).toMillis();
      request.put("wait_seconds", Math.max(left, Math.min(wait.toMillis(), MIN_RETRY_WAIT_MILLIS)) / 1000.0);
      return request;
    };
    return transport.call("/v1/result", withTimeLeft, wait, answer -> {
      if (!answer.has("outcome")) {
        var message = new StringBuilder("task " + request.get("task"))
            .append(" is not known to have ended; ask again, or give a longer wait.");
        if (answer.has("missing")) {
          answer.getAsJsonArray("missing").forEach(why -> message.append(' ').append(why.getAsString()));
        }
        throw new SidelightException("DEADLINE_EXCEEDED", message.toString());
      }
      return new Result(answer);
    });
  }

  /** Gives a task's stdout, or its {@code file}, until its last byte is in. Missing bytes are a failure. */
  public Stream<byte[]> output(String frameworkId, Object task, Map<String, ?> query) {
    return output(frameworkId, task, query, Sidelight::refuseGap);
  }

  /** The same, but {@code onGap} takes each response that tells of missing bytes, and the stream goes on. */
  public Stream<byte[]> output(
      String frameworkId, Object task, Map<String, ?> query, Consumer<JsonObject> onGap) {
    var request = TaskQuery.of(frameworkId, task, false);
    request.put("follow", true);
    request.putAll(query);
    var responses = new Responses(transport, "/v1/output/read", request);
    return responses.stream(response -> {
      if (response.has("gap")) {
        onGap.accept(response);
      } else if (response.has("end")) {
        if (response.getAsJsonObject("end").get("reason").getAsString().equals("NEVER_SEEN")) {
          throw new SidelightException("NOT_FOUND", "no run of task " + request.get("task")
              + " was seen; check the ids, and that its agent has a sidecar, or raise wait_seconds");
        }
        responses.close();
      }
      return response.has("data");
    }).map(response -> new Chunk(response).data());
  }

  /**
   * Gives all output that matches, from this call on or from {@code cursor} or {@code since}. Missing bytes
   * are a failure.
   */
  public Stream<Chunk> subscribe(Map<String, ?> query) {
    return subscribe(query, Sidelight::refuseGap);
  }

  /** The same, but {@code onGap} takes each response that tells of missing bytes, and the stream goes on. */
  public Stream<Chunk> subscribe(Map<String, ?> query, Consumer<JsonObject> onGap) {
    return new Responses(transport, "/v1/output/events", query).started().stream(response -> {
      if (response.has("gap")) {
        onGap.accept(response);
      }
      return response.has("data") || response.has("end");
    }).map(Chunk::new);
  }

  /**
   * Gives starts, ends and crash loops, from this call on or from {@code cursor} or {@code since}. Each is a
   * WatchRunsResponse, with its {@code event} and its {@code cursor}.
   */
  public Stream<JsonObject> events(Map<String, ?> query) {
    return new Responses(transport, "/v1/runs/events", query).started().stream(next -> next.has("event"));
  }

  /** Gives a GetUsageResponse with the rows of all pages, or of one page if {@code page_size} is given. */
  public JsonObject usage(Map<String, ?> query) {
    var request = new HashMap<String, Object>(query);
    JsonObject answer = get("/v1/usage", request);
    while (query.get("page_size") == null && !answer.get("next_page_token").getAsString().isEmpty()) {
      request.put("page_token", answer.get("next_page_token").getAsString());
      JsonObject page = get("/v1/usage", request);
      answer.getAsJsonArray("rows").addAll(page.getAsJsonArray("rows"));
      answer.add("next_page_token", page.get("next_page_token"));
    }
    return answer;
  }

  /** Gives the answer of any other JSON route, such as {@code /v1/runs}. */
  public JsonObject get(String route, Map<String, ?> query) {
    var answer = transport.call(route.replaceFirst("^/*", "/"), () -> query, Duration.ZERO, json -> json);
    try {
      return answer.get();
    } catch (ExecutionException wrapped) {
      Throwable failure = wrapped.getCause();
      String code = failure instanceof SidelightException ? ((SidelightException) failure).code() : "UNKNOWN";
      throw new SidelightException(code, failure.getMessage(), failure);
    } catch (InterruptedException interruption) {
      answer.cancel(true);
      throw SidelightException.interrupted(interruption);
    }
  }

  private static void refuseGap(JsonObject response) {
    JsonObject gap = response.getAsJsonObject("gap");
    JsonObject source = response.getAsJsonObject("source");
    String run = source != null && source.has("container_id") ? source.get("container_id").getAsString() : "";
    throw new SidelightException("DATA_LOSS", "output is missing at offset " + gap.get("offset").getAsString()
        + (run.isEmpty() ? "" : " of run " + run) + " (" + gap.get("reason").getAsString()
        + "); give onGap to go on past gaps");
  }

  /** The settings of a client. Each is checked as it is given. */
  public static final class Builder {
    /** An aggregator writes to a quiet stream every 15 s, and keeps a call in its queue for at most 30 s. */
    Duration silence = Duration.ofSeconds(45);
    private final List<String> addresses;
    private Supplier<String> token;
    private SSLContext tls;
    private Duration retryFor = Duration.ofMinutes(2);

    private Builder(String... texts) {
      addresses = Arrays.stream(String.join(",", texts).split(",", -1))
          .map(text -> Settings.address(text.strip()))
          .collect(Collectors.toUnmodifiableList());
    }

    /** Sends this token with every call. */
    public Builder token(String text) {
      String checked = Settings.token(text, "the token");
      token = () -> checked;
      return this;
    }

    /** Sends the token in this file, which is read again for each request. */
    public Builder tokenFile(Path file) {
      Settings.readToken(file);
      token = () -> Settings.readToken(file);
      return this;
    }

    /** Trusts the authorities in this PEM file in place of the JVM's. */
    public Builder caFile(Path file) {
      return sslContext(Settings.trusting(file));
    }

    /** Takes the place of {@link #caFile}, and can also hold a client certificate. */
    public Builder sslContext(SSLContext context) {
      if (!addresses.stream().allMatch(address -> address.startsWith("https:"))) {
        throw SidelightException.invalid(
            "TLS is set up, but an address is not encrypted; write it with https://");
      }
      tls = context;
      return this;
    }

    /** A call gives up when it has failed for this long with no progress. The default is two minutes. */
    public Builder retryFor(Duration time) {
      retryFor = time;
      return this;
    }

    /** Makes the client, and no connection yet. */
    public Sidelight build() {
      return new Sidelight(new Transport(addresses, token, tls, retryFor, silence));
    }
  }
}
