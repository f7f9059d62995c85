package sidelight.client;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodySubscribers;
import java.net.http.HttpResponse.ResponseInfo;
import java.net.http.HttpTimeoutException;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Flow;
import java.util.concurrent.LinkedBlockingQueue;

/** One request for server-sent events. Lines pass through a queue, as HttpClient has no limit on silence. */
final class Connection implements Flow.Subscriber<String> {
  private static final Object END = new Object();

  /** It holds at most one line, and then END or a failure. */
  private final BlockingQueue<Object> queue = new LinkedBlockingQueue<>();
  private final CompletableFuture<Flow.Subscription> subscription = new CompletableFuture<>();
  private final CompletableFuture<?> exchange;
  private final Duration silence;
  private final long startNanos = System.nanoTime();
  private volatile ResponseInfo head;

  Connection(Transport transport, HttpRequest request) {
    silence = transport.silence;
    exchange = transport.http.sendAsync(request, info -> {
      head = info;
      return BodySubscribers.fromLineSubscriber(this);
    });
    exchange.whenComplete((reply, failure) -> {
      if (failure != null) {
        onError(failure);
      }
    });
  }

  Duration age() {
    return Duration.ofNanos(System.nanoTime() - startNanos);
  }

  /** Gives the fields of the next whole event, or null once the body has ended properly. */
  Map<String, String> nextEvent() throws IOException, InterruptedException {
    var fields = new HashMap<String, String>();
    String line = nextLine();
    if (head.statusCode() != HttpURLConnection.HTTP_OK) {
      // An aggregator's error is one line.
      throw Transport.refusal(head.statusCode(), String.valueOf(line));
    }
    if (!head.headers().firstValue("Content-Type").orElse("").startsWith("text/event-stream")) {
      throw Transport.notAnAggregator();
    }
    for (; line != null && !line.isEmpty(); line = nextLine()) {
      String[] field = line.split(":", 2);
      fields.put(field[0], field.length == 2 ? field[1].strip() : "");
    }
    if (line != null && "error".equals(fields.get("event"))) {
      throw Transport.refusal(head.statusCode(), fields.get("data"));
    }
    return line == null ? null : fields;
  }

  /** Any thread may call it. A read that is waiting then fails. */
  void close() {
    onError(new IOException("the stream was closed"));
    subscription.thenAccept(Flow.Subscription::cancel);
    exchange.cancel(true);
  }

  private String nextLine() throws IOException, InterruptedException {
    subscription.thenAccept(lines -> lines.request(1));
    Object item = queue.poll(silence.toMillis(), MILLISECONDS);
    if (item == null) {
      throw new HttpTimeoutException("it was silent for " + silence.toSeconds() + " s");
    }
    if (item instanceof Throwable) {
      throw new CompletionException((Throwable) item);
    }
    return item == END ? null : (String) item;
  }

  @Override
  public void onSubscribe(Flow.Subscription lines) {
    subscription.complete(lines);
  }

  @Override
  public void onNext(String line) {
    queue.add(line);
  }

  @Override
  public void onError(Throwable failure) {
    queue.add(failure instanceof CompletionException ? failure.getCause() : failure);
  }

  @Override
  public void onComplete() {
    queue.add(END);
  }
}
